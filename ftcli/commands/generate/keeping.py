"""Makes training rows of a model's samples: it chooses among a row's samples, and writes those as `train` reads them.

A made row has its conversation in `messages`, so it needs no templates. It also has the input row's columns, with the
new answer in the answer's column, so the templates of the input's recipe read it too.
"""

import base64
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from ftcli.commands.generate.drawing import Drawn
from ftcli.commands.generate.prompts import EncodedPrompt
from ftcli.commands.generate.tables import input_name
from ftcli.data.formats.conversation import Message, Part
from ftcli.data.formats.detect import ANSWERS, CHOSEN, MADE_BY, REJECTED, TEMPLATE_ARGS
from ftcli.data.records import loose
from ftcli.disk.cache import cache_root
from ftcli.disk.fingerprint import value_digest
from ftcli.errors import InputError
from ftcli.recipe import template
from ftcli.recipe.data import Source
from ftcli.recipe.rewards import WrittenReward
from ftcli.rewards.transcript import as_written

_WITHOUT_A_TOP = ("length", "model")  # rewards for which 1 does not mean right


class Keep(StrEnum):
    """Says which of a row's samples become training rows."""

    ALL = "all"
    PASSING = "passing"
    BEST = "best"
    PAIRS = "pairs"


def passing_reward(
    keep: Keep, given: float | None, specs: Sequence[WrittenReward], has_environment: bool
) -> float | None:
    """Returns the least reward of a sample that is kept. To pass, by default, every reward must be at its top of 1."""
    if keep == Keep.ALL and given is not None:
        raise InputError("--min-reward has no effect with --keep all.\n  Write --keep passing.")
    if keep != Keep.ALL and not specs and not has_environment:
        raise InputError(f"--keep {keep} goes by a reward.\n  Give one, as in --reward exact_match.")
    if keep != Keep.PASSING or given is not None:
        return given
    if has_environment or any(spec.type in _WITHOUT_A_TOP for spec in specs):
        raise InputError("--keep passing: these rewards have no top score.\n  Give the least with --min-reward.")
    return sum(max(spec.weight, 0) for spec in specs)


@dataclass
class Keeper:
    """Chooses among each row's samples, and counts why the others are left out."""

    keep: Keep
    min_reward: float | None
    left_out: Counter[str] = field(default_factory=Counter)  # samples, by the reason

    def choose(self, group: Sequence[Drawn]) -> list[list[Drawn]]:
        """Returns the samples of each training row that a row gives: a single sample, or the two of a pair."""
        usable: dict[str, Drawn] = {}
        for sample in group:
            sample.answer["generated_kept"] = None
            reason = self._flaw(sample)
            if not reason and usable.setdefault(value_digest(sample.messages), sample) is not sample:
                reason = "repeat another sample"
            if reason:
                self.left_out[reason] += 1
        samples = list(usable.values())
        passing = [sample for sample in samples if self._passes(sample)]
        rows = [[sample] for sample in passing]
        if passing and self.keep == Keep.BEST:
            rows = [[max(passing, key=_reward)]]
        if passing and self.keep == Keep.PAIRS:
            best, worst = max(passing, key=_reward), min(samples, key=_reward)
            rows = [[best, worst]] if _reward(best) > _reward(worst) else []
        for row in rows:
            row[0].answer["generated_kept"] = "answer" if len(row) == 1 else "chosen"
            for rejected in row[1:]:
                rejected.answer["generated_kept"] = "rejected"
        self.left_out.update(self._why_not(sample, rows) for sample in samples if not sample.answer["generated_kept"])
        return rows

    def _flaw(self, sample: Drawn) -> str | None:
        """Returns why a sample can be in no training row, not even as the worse of a pair."""
        if "error" in sample.answer:
            return "got no answer"
        if not sample.answer["stopped"]:
            return "were cut off"
        if sample.messages is None:
            return "are blank or have a bad tool call"
        if self.keep != Keep.ALL and sample.answer["generated_reward"] is None:
            return "got no reward"
        return None

    def _passes(self, sample: Drawn) -> bool:
        return self.min_reward is None or _reward(sample) >= self.min_reward - 1e-9  # a sum of weights is rounded

    def _why_not(self, sample: Drawn, rows: list[list[Drawn]]) -> str:
        if not self._passes(sample):
            return f"have a reward below {self.min_reward:g}"
        if self.keep == Keep.BEST:
            return "are not their row's best"
        return "are neither best nor worst" if rows else "have no worse sample to pair with"


def _reward(sample: Drawn) -> float:
    reward = sample.answer["generated_reward"]
    assert reward is not None
    return reward


def training_row(
    prompt: EncodedPrompt, samples: Sequence[Drawn], source: Source, tools: Any, made_by: dict[str, Any]
) -> dict[str, Any]:
    """Returns the row for a sample, or for a pair. `source` has the input's templates, and `tools` are an agent's."""
    chat = prompt.chat
    assert chat is not None
    answers = [sample.messages or [] for sample in samples]
    asked = samples[0].prompt or list(map(_message, chat.messages))
    made: dict[str, Any] = {}
    if len(samples) == 1:
        made[_answer_column(source, prompt)] = _cell(answers[0])
        made["messages"] = [*asked, *answers[0]]
    else:
        made["messages"] = asked
        for key, messages in zip(("chosen", "rejected"), answers, strict=True):
            made[key] = made[_bare_column(getattr(source, key), source) or key] = _cell(messages)
    extras = {"tools": chat.tools or tools, TEMPLATE_ARGS: chat.template_args}
    made |= {name: value for name, value in extras.items() if value}
    facts = {"source": prompt.record.source, **made_by}
    for name, sample in zip(("reward", "rejected_reward"), samples, strict=False):
        if "generated_reward" in sample.answer:
            facts[name] = sample.answer["generated_reward"]
    made[MADE_BY] = facts
    return _input_columns(prompt, source, made) | made


def _input_columns(prompt: EncodedPrompt, source: Source, made: dict[str, Any]) -> dict[str, Any]:
    """Returns the input row's columns. An old answer gets `input_` before its name, so that nothing trains on it."""
    assert prompt.chat is not None
    in_prompt = {_top(name) for text in (source.system, source.prompt) for name in template.columns(text)}
    in_answer = {
        _top(name) for text in (source.completion, source.chosen, source.rejected) for name in template.columns(text)
    }
    taken = {*in_answer, *ANSWERS, *CHOSEN, *REJECTED} - in_prompt
    taken |= {*map(loose, made), "conversations", "conversation", _top(source.messages or "messages")}
    first = prompt.chat.messages[0]
    columns = {}
    for name, value in prompt.record.fields.items():
        is_other_system = loose(name) in ("system", "system_prompt") and (first.role, first.content) != (
            "system",
            value,
        )
        if input_name(loose(name), taken) != loose(name) or (is_other_system and loose(name) not in in_prompt):
            name = f"input_{name}"
        columns[name] = value
    return columns


def _top(name: str) -> str:
    """Returns the column that a template's dotted name starts with, as a loose name."""
    return loose(name.partition(".")[0])


def _answer_column(source: Source, prompt: EncodedPrompt) -> str:
    """Returns the column that the input's recipe reads an answer from, if the answer can stand there as it is."""
    if source.completion:
        return _bare_column(source.completion, source) or "completion"
    in_prompt = set(map(_top, template.columns(source.prompt)))
    present = {loose(name): name for name in prompt.record.fields}
    return next((present[name] for name in ANSWERS if name in present.keys() - in_prompt), "completion")


def _bare_column(text: str | None, source: Source) -> str | None:
    """Returns the column that a template is, if it adds nothing to it and no mapping changes it."""
    names = template.columns(text)
    if len(names) != 1 or text != f"{{{names[0]}}}" or "." in names[0]:
        return None
    return None if loose(names[0]) in map(loose, source.map or ()) else names[0]


def _cell(messages: list[dict[str, Any]]) -> Any:
    """Returns an answer for a column: as text, unless it has reasoning, calls or several turns."""
    if len(messages) == 1 and messages[0].keys() == {"role", "content"}:
        return messages[0]["content"]
    return messages


def _message(message: Message) -> dict[str, Any]:
    """Returns a message of the prompt. An earlier answer is the data's and not the model's, so it is not trained."""
    written = as_written(message) | (message.others or {})
    if message.images:
        written["content"] = list(map(_part, message.parts))
    if message.calls:
        written["tool_calls"] = [call.as_written() for call in message.calls]
    if message.call_id:
        written["tool_call_id"] = message.call_id
    if message.role == "assistant":
        written["weight"] = 0
    return written


def _part(part: Part) -> dict[str, str]:
    """Returns a part of a message. An image that has only the cache's copy goes into the row itself."""
    image = part.image
    if image is None:
        return {"type": "text", "text": part.text}
    if image.path.is_relative_to(cache_root()):
        return {"type": "image", "image": f"data:;base64,{base64.b64encode(image.read()).decode()}"}
    return {"type": "image", "image": str(image.path.absolute())}
