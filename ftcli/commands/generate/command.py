"""Runs `ftcli generate` on a file: it answers each row, and writes the answers, or the training rows made of them."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ftcli.commands.generate.answering import AGENT_FAILED, Answerer
from ftcli.commands.generate.drawing import Drawer, build_scoring
from ftcli.commands.generate.excluding import without_evaluated
from ftcli.commands.generate.keeping import Keep, Keeper, passing_reward
from ftcli.commands.generate.made_rows import training_row
from ftcli.commands.generate.opening import Asking, open_answerer
from ftcli.commands.generate.prompts import EncodedPrompt
from ftcli.commands.generate.tables import claimed_output, flat, flat_names, write_rows
from ftcli.commands.given import ModelLike
from ftcli.commands.journals import keeping_work
from ftcli.commands.model_source import ModelSource
from ftcli.disk.journal import Journal
from ftcli.errors import InputError, RunError
from ftcli.observer import Observer
from ftcli.recipe.data import Source
from ftcli.recipe.flags import rewards_of
from ftcli.recipe.rewards import WrittenReward, reward_names
from ftcli.recipe.schema import Recipe
from ftcli.results import Answer
from ftcli.rewards.trial import NEED_ANSWERS
from ftcli.version import __version__


class Making(NamedTuple):
    """The flags that make training data of a model's answers."""

    samples: int = 1
    rewards: Sequence[str | Mapping[str, Any]] = ()
    keep: str | None = None
    min_reward: float | None = None
    exclude: Sequence[ModelLike] = ()

    @property
    def is_asked_for(self) -> bool:
        return self.samples != 1 or bool(self.rewards or self.keep or self.exclude) or self.min_reward is not None


def generate_for_file(
    source: ModelSource,
    asking: Asking,
    making: Making,
    data: Source,
    output: Path | None,
    overwrite: bool,
    each: Callable[[Answer], None],
    observer: Observer,
) -> list[Answer]:
    """Returns the answers to every row of `data`, and writes any output. `each` gets the answers as they come."""
    specs = _rewards(source, making)
    keeper = _keeper(source, making, specs, output)
    with ExitStack() as closing:
        closing.enter_context(
            claimed_output(output, overwrite, [_without_awaited(source.recipe, output, keeper)], data)
        )
        journal = Journal()
        if output or source.is_served or specs:  # otherwise each answer is printed, and has cost nothing
            journal = closing.enter_context(keeping_work(output, _what_is_asked(asking, source, data), observer))
        is_scored = bool(specs) or (keeper is not None and keeper.keep != Keep.ALL)
        answerer = open_answerer(source, asking, journal, observer, making.samples, is_scored)
        prompts = answerer.encoder.in_file(data)
        if keeper:
            prompts = without_evaluated(prompts, answerer, making.exclude, output)
        _require_right_answers(specs, prompts)
        scoring = build_scoring(answerer, specs, journal, closing) if is_scored else None
        drawer = Drawer(answerer, journal, making.samples, scoring, counts_tokens=making.is_asked_for)
        closing.callback(_report_tokens, drawer, observer)

        answers = []
        made = []
        templates = source.completed(data)
        made_by = _made_by(answerer, making, specs, keeper)
        tools = answerer.encoder.merger.tools
        for group, prompt in zip(drawer.rows(prompts), prompts, strict=True):
            for samples in keeper.choose(group) if keeper else ():
                made.append(training_row(prompt, samples, templates, tools, made_by))
            for sample in group:
                answers.append(sample.answer)
                each(sample.answer)
        _report_answers(answers, observer)
        if output and keeper:
            _write_made(output, made, len(prompts), keeper, observer)
        elif output:
            write_rows(output, map(flat, answers), flat_names(answers, _expected_fields(answerer)))
    return answers


def _what_is_asked(asking: Asking, source: ModelSource, data: Source) -> object:
    """Returns what tells this command's answers from another's, but not from those of the same command with a fix."""
    model = [source.name, asking.server.model, asking.base, repr(asking.like)]
    return ["generate", os.getcwd(), model, data.model_dump(mode="json"), asking.system, dict(asking.sampling)]


def _without_awaited(recipe: Recipe, output: Path | None, keeper: Keeper | None) -> Recipe:
    """Returns the recipe without a training file that is yet to be made as `output`, and so is no input."""
    if not (keeper and output) or output.exists():
        return recipe
    awaited = [key for key, source in recipe.data.sources("train") if source.path == os.path.abspath(output)]
    data = recipe.data.with_sources(dict.fromkeys(awaited, Source(path=os.devnull)))
    return recipe.model_copy(update={"data": data})


def _rewards(source: ModelSource, making: Making) -> list[WrittenReward]:
    """Returns the rewards of --reward; or those of the model's grpo recipe, if samples are to be chosen by a reward."""
    if making.samples < 1:
        raise InputError("--samples is below 1, so no answer would be sampled.\n  Write 1 or more.")
    if making.is_asked_for and source.scores:
        raise InputError(
            "A reward model draws no samples.\n  Give it to --reward, as in '{type: model, name: FOLDER}'."
        )
    if (making.rewards or making.keep) and not source.has_chats:
        raise InputError(
            f"{source.name} was trained on raw text, and has no prompts.\n  Leave out --reward and --keep."
        )
    if making.rewards:
        return rewards_of(making.rewards)
    return source.recipe.trainer.reward_specs if making.keep not in (None, Keep.ALL) else []


def _keeper(source: ModelSource, making: Making, specs: list[WrittenReward], output: Path | None) -> Keeper | None:
    """Checks the flags that choose training rows, and returns what chooses them; or None without --keep."""
    if making.keep is None:
        if making.min_reward is not None or making.exclude:
            raise InputError("--min-reward and --exclude choose training rows.\n  Give --keep too.")
        return None
    if making.keep not in list(Keep):
        raise InputError(f"--keep: there is no {making.keep}.\n  Write one of {', '.join(Keep)}.")
    keep = Keep(making.keep)
    if not output or output.suffix.lower() != ".jsonl":
        raise InputError("--keep writes training rows as JSON Lines.\n  Give a file, as in --output made.jsonl.")
    if keep in (Keep.BEST, Keep.PAIRS) and making.samples < 2:
        raise InputError(f"--keep {keep} chooses among a row's samples.\n  Give several, as in --samples 4.")
    agent = source.recipe.trainer.agent_options
    if agent and agent.program:
        raise InputError("--keep: a rollout of trainer.agent is not one conversation.\n  Leave the flag out.")
    return Keeper(keep, passing_reward(keep, making.min_reward, specs, bool(agent and agent.environment)))


def _require_right_answers(specs: list[WrittenReward], prompts: Sequence[EncodedPrompt]) -> None:
    """Raises, before anything is drawn, if a reward compares with the right answer and no row has one."""
    records = (prompt.example.record for prompt in prompts if prompt.example)
    needy = [spec.type for spec in specs if spec.type in NEED_ANSWERS]
    if needy and not any(record and record.answer for record in records):
        fix = "Name its column, as in --data '{path: ..., completion: \"{solution}\"}'."
        raise InputError(f"--reward: {needy[0]} needs each row's right answer, and these rows have none.\n  {fix}")


def _made_by(answerer: Answerer, making: Making, specs: list[WrittenReward], keeper: Keeper | None) -> dict[str, Any]:
    """Returns what each training row says of the model and the settings that made it."""
    if keeper is None:
        return {}
    model = answerer.model
    facts: dict[str, Any]
    if answerer.server:
        facts = {"model": answerer.server.endpoint.model, "url": answerer.server.endpoint.url}
    else:
        facts = {"model": model.stored.name, "weights": model.digest[:16], "seed": answerer.seed}
        facts["step"] = model.stored.step if model.is_tuned else 0
    if answerer.choices:
        facts["choices"] = len(answerer.choices.answers)
    else:
        facts["sampling"] = answerer.sampling.model_dump()
    facts |= {"samples": making.samples, "keep": str(keeper.keep), "min_reward": keeper.min_reward}
    return facts | {"rewards": reward_names(specs), "ftcli": __version__}


def _expected_fields(answerer: Answerer) -> list[str]:
    """Returns the fields that a CSV file of this model's answers has, whether or not any answer has them."""
    if answerer.model.stored.scores:
        return []
    fields = ["generated", "stopped"]
    if answerer.model.merger.renderer.replies.reasoning_closer:
        fields += ["generated_reasoning", "generated_answer", "generated_calls"]
    return fields


def _report_answers(answers: Sequence[Answer], observer: Observer) -> None:
    cut_off = sum(answer.get("stopped") is False for answer in answers)
    if cut_off:
        observer.warn(f"{cut_off:,} answers were cut off; raise --max-new-tokens for longer ones")
    failed = sum(answer.get("error", "").startswith(AGENT_FAILED) for answer in answers)
    if failed:
        observer.warn(f"The agent failed in {failed:,} of {len(answers):,} rollouts. Each has its cause as `error`")
    refused = [answer for answer in answers if answer.get("error", "").startswith("the server")]
    if refused:
        text = f"The server refused {len(refused):,} prompts. For {refused[0]['source']}, {refused[0]['error']}"
        if all("error" in answer for answer in answers):
            raise RunError(f"{text}.\n  Check the server's content filter and context length, and --max-new-tokens.")
        observer.warn(text)
    rewards = [reward for answer in answers for reward in [answer.get("generated_reward")] if reward is not None]
    if rewards:
        observer.note(f"Rewards are from {min(rewards):.3g} to {max(rewards):.3g}, and {fmean(rewards):.3g} on average")


def _report_tokens(drawer: Drawer, observer: Observer) -> None:
    """Says how many tokens this command has used, whether or not it has finished."""
    server = drawer.answerer.server
    if server and server.endpoint.usage.requests:
        observer.note(f"{server.name} took {server.endpoint.usage}")
    if drawer.drawn.answer_tokens:
        observer.note(f"The model took {drawer.drawn}")
    for name, judge in drawer.scoring.rewards.judges.items() if drawer.scoring else ():
        observer.note(f"The {name} took {judge.client.usage}")


def _write_made(output: Path, made: list[dict[str, Any]], prompts: int, keeper: Keeper, observer: Observer) -> None:
    """Writes the training rows, and accounts for every sample. With no rows it raises, which keeps the journal."""
    reasons = "; ".join(f"{count:,} {reason}" for reason, count in keeper.left_out.most_common())
    if not made:
        raise RunError(f"No sample is kept: {reasons}.\n  Change --keep, --min-reward or the sampling flags.")
    write_rows(output, made, [])
    noun = "pairs" if keeper.keep == Keep.PAIRS else "training rows"
    observer.note(f"Wrote {len(made):,} {noun} to {output}, from {prompts:,} prompts")
    if reasons:
        observer.note(f"Samples that are left out: {reasons}")
