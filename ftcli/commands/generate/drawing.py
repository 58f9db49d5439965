"""Draws the samples of a file's rows, a part at a time, and scores them with any rewards.

Each finished row of a local model goes into the journal. A server and a judge put each of their answers there.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ftcli.build.config import BuildContext, RunConfig
from ftcli.build.rewards import Rewards, build_rewards
from ftcli.build.run_models import RunModels, require_reward_model
from ftcli.commands.generate.answering import Answerer
from ftcli.commands.generate.prompts import EncodedPrompt
from ftcli.commands.model_source import alone
from ftcli.commands.saved_run import open_saved_run
from ftcli.data.encode.replies.argument_types import with_types
from ftcli.data.encode.tokens import MARK
from ftcli.data.formats.conversation import Call, Conversation, Message, Part
from ftcli.disk.fingerprint import code_digest, value_digest
from ftcli.disk.journal import Journal
from ftcli.errors import InputError
from ftcli.generation.chat_client import Usage
from ftcli.generation.rollout import EVALUATION
from ftcli.metrics.questions import Response
from ftcli.metrics.task import in_parts
from ftcli.model.base import open_base
from ftcli.model.heads import REWARD_HEAD
from ftcli.recipe.requirements import unusable_rewards
from ftcli.recipe.rewards import Model, WrittenReward
from ftcli.recipe.sampling import TrainingSampling
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Common, Grpo
from ftcli.results import Answer
from ftcli.rewards.pool import RewardInput
from ftcli.rewards.transcript import as_written
from ftcli.runs.folder import STATE
from ftcli.trainers.grpo import total_reward


class Drawn(NamedTuple):
    """One sample of a row, as the user is given it and as a training row would have it."""

    answer: Answer
    messages: list[dict[str, Any]] | None = None  # what the model said; None if it is cut off, blank or malformed
    prompt: list[dict[str, Any]] | None = None  # of an agent, with what its environment added


class SampleRewards(NamedTuple):
    """The rewards that score the samples, and the recipe that names them."""

    recipe: Recipe
    rewards: Rewards


def build_scoring(
    answerer: Answerer, specs: list[WrittenReward], journal: Journal, closing: ExitStack
) -> SampleRewards:
    """Loads the rewards, as a grpo run of this model would. It asks each judge once."""
    model = answerer.model
    trainer = model.recipe.trainer
    specs = list(map(_with_run_opened, specs))
    settings = {key: getattr(trainer, key) for key in (Grpo if isinstance(trainer, Grpo) else Common).model_fields}
    settings.update(type="grpo", rewards=specs, sampling=TrainingSampling(**dict(answerer.sampling)), reference=None)
    grpo = Grpo.model_construct(**settings)
    recipe = model.recipe.model_copy(update={"trainer": grpo})
    for conflict in unusable_rewards(specs):
        raise InputError(f"--reward: {conflict.cause}.\n  {conflict.fix}")
    frozen = {key: open_base(spec, REWARD_HEAD, "--reward") for key, spec in recipe.frozen_models().items()}
    for info in frozen.values():
        require_reward_model(info)
    tools = answerer.agent.description if answerer.agent else None
    models = RunModels(model.base, answerer.encoder.merger, tools, frozen)
    rewards = build_rewards(
        BuildContext(RunConfig(recipe, recipe, 1, 1), models, alone(recipe), answerer.observer, closing)
    )
    assert rewards is not None
    for judge in rewards.judges.values():
        judge.client.journal = journal
    return SampleRewards(recipe, rewards)


def _with_run_opened(spec: WrittenReward) -> WrittenReward:
    """Returns the reward with the folder of its model, if it names a reward run."""
    if isinstance(spec, Model) and Path(spec.name, STATE).is_file():
        return spec.model_copy(update={"name": str(open_saved_run(Path(spec.name)).folder.model)})
    return spec


@dataclass
class Drawer:
    """Gets each row's samples from the journal, or else draws and scores them."""

    answerer: Answerer
    journal: Journal
    samples: int
    scoring: SampleRewards | None
    counts_tokens: bool  # each answer gets its tokens, as a server's always does
    drawn: Usage = field(default_factory=Usage)  # by a local model, in this command

    def rows(self, prompts: Sequence[EncodedPrompt]) -> Iterator[list[Drawn]]:
        """Yields the samples of each row, in order. A row that cannot be asked has a single answer, with its error."""
        answerer = self.answerer
        size = max(1, answerer.samples_at_once(prompts) // self.samples)
        for part in in_parts(len(prompts), "Answering", answerer.observer, size):
            done = {row: self._earlier(prompts[row], row) for row in part}
            missing = [row for row in part if not done[row]]
            for row, group in zip(missing, self._draw(prompts, missing), strict=True):
                done[row] = group
                if not answerer.server and self.journal.path:
                    self.journal.put(self._key(prompts[row], row), group)
            for row in part:
                record = prompts[row].record
                place: Answer = {"source": record.source, "columns": record.fields}
                yield [sample._replace(answer=place | sample.answer) for sample in done[row]]

    def _earlier(self, prompt: EncodedPrompt, row: int) -> list[Drawn]:
        """Returns the row's error, or the samples that an earlier command finished, or else nothing."""
        if prompt.error:
            return [Drawn({"error": prompt.error})]
        if self.answerer.server or not self.journal.has_earlier_work:
            return []
        return [Drawn(*sample) for sample in self.journal.get(self._key(prompt, row)) or ()]

    def _key(self, prompt: EncodedPrompt, row: int) -> list[Any]:
        """Returns all that a local model's samples of a row depend on. The row's number is in their seeds."""
        assert prompt.example is not None
        tokens = [sequence.ids.tolist() for sequence in prompt.example.sequences]
        return [self._settings, row, tokens, prompt.example.record]

    @cached_property
    def _settings(self) -> str:
        answerer = self.answerer
        recipe = self.scoring.recipe if self.scoring else answerer.model.recipe
        rewards = [spec.model_dump(mode="json") for spec in recipe.trainer.reward_specs]
        code = [code_digest(path) for path in recipe.code_files().values() if path.is_file()]
        choices = answerer.choices and list(answerer.choices.answers)
        drawing = [answerer.sampling.model_dump(), answerer.seed, self.samples, choices, self.counts_tokens]
        return value_digest([answerer.model.digest, drawing, bool(self.scoring), rewards, code])

    def _draw(self, prompts: Sequence[EncodedPrompt], rows: list[int]) -> list[list[Drawn]]:
        """Returns new samples of each of the prompts at `rows`."""
        if self.answerer.model.stored.scores:
            return [[Drawn(answer)] for answer in self.answerer.answers(prompts, rows, EVALUATION)]
        sampled = iter(self.answerer.sample(prompts, rows, EVALUATION, self.samples))
        groups = []
        to_score = []
        for row in rows:
            prompt = prompts[row]
            group = []
            for number in range(1, self.samples + 1):
                answer, response = next(sampled)
                if self.samples > 1:
                    answer["generated_sample"] = number
                group.append(self._sample(prompt, answer, response))
                if response:
                    to_score.append((row, answer, response))
            groups.append(group)
        if self.scoring and to_score:
            _add_rewards(self.scoring, prompts, to_score)
        return groups

    def _sample(self, prompt: EncodedPrompt, answer: Answer, response: Response | None) -> Drawn:
        """Counts a sample's tokens, and puts it in the form of messages."""
        assert prompt.example is not None
        if response is None or not self.counts_tokens:
            return Drawn(answer)
        if not self.answerer.server:
            answer["generated_tokens"] = {"prompt": prompt.example.tokens, "answer": len(response.ids)}
            self.drawn.prompt_tokens += prompt.example.tokens
            self.drawn.answer_tokens += len(response.ids)
        if not response.stopped:
            return Drawn(answer)
        if response.transcript:
            transcript = response.transcript
            return Drawn(answer, None if transcript.failures else transcript.messages, transcript.prompt)
        return Drawn(answer, _as_messages(response, prompt.chat))


def _as_messages(response: Response, chat: Conversation | None) -> list[dict[str, Any]] | None:
    """Returns an answer as a list of one message, or None if it is blank or has a call that no tool could take."""
    reply = response.reply
    tools = chat.tools if chat else None
    offered = [tool["function"]["name"] for tool in tools or ()]
    if not response.output or (tools and (reply.is_malformed or any(name not in offered for name, _ in reply.calls))):
        return None
    text = reply.output
    calls: tuple[Call, ...] = ()
    if tools and reply.calls:
        text = reply.answer
        calls = tuple(Call("", *call) for call in with_types(reply.calls, tools))
    parts = (Part((text or "").replace(MARK, "")),)
    return [as_written(Message("assistant", parts, reasoning=reply.reasoning.replace(MARK, ""), calls=calls))]


def _add_rewards(
    scoring: SampleRewards, prompts: Sequence[EncodedPrompt], samples: Sequence[tuple[int, Answer, Response]]
) -> None:
    """Scores samples, and writes each reward and their weighted sum into the answers. Each comes with its row."""
    entries = []
    by_row: dict[int, list[int]] = {}
    for index, (row, _, response) in enumerate(samples):
        example = prompts[row].example
        assert example is not None
        entry = RewardInput.of(example, response.text, response.ids, response.reply, response.transcript)
        entries.append(entry._replace(served_tokens=response.served_tokens))
        by_row.setdefault(row, []).append(index)
    values = scoring.rewards(entries, 0, 1).values
    for indices in by_row.values():  # a reward that a sample lacks counts as its mean over the row's other samples
        tables = {name: np.array([[given[index] for index in indices]], np.float64) for name, given in values.items()}
        (totals,) = total_reward(scoring.recipe.trainer.reward_specs, tables).tolist()
        for index, total in zip(indices, totals, strict=True):
            answer = samples[index][1]
            answer["generated_rewards"] = {name: given[index] for name, given in values.items()}
            is_unjudged = any(values[name][index] is None for name in scoring.rewards.judges)
            answer["generated_reward"] = None if is_unjudged or np.isnan(total) else total
