"""A pair or a labelled row to an Example: one sequence for each side, over one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ftcli.data.encode.merging import EVEN_SHORTENED, TOO_LONG, Merged, Merger
from ftcli.data.encode.tokens import UnfitError, led_by
from ftcli.data.encode.truncation import shorten
from ftcli.data.example import Example, TokenSequence
from ftcli.data.formats.conversation import Conversation, Message, Preference, Row
from ftcli.errors import InputError
from ftcli.recipe.data import Overflow

IDENTICAL = "identical pair"


@dataclass(frozen=True)
class PreferenceMerger(Merger):
    """For dpo and kto, a side is what sft would train."""

    def _merge(self, row: Row) -> Merged:
        assert isinstance(row, Preference)
        if len(row.sides) == 2 and any(side.messages[row.shared].role != "assistant" for side in row.sides):
            return Merged(dropped="the two sides have different prompts")
        sides = self._sides(row.sides)
        if reason := max(side.dropped for side in sides):
            return Merged(dropped=reason)
        whole = _sequences(sides)
        length = max(map(len, whole))
        warning = max(side.warning for side in sides)
        if _are_identical(whole):
            return Merged(dropped=IDENTICAL)
        if self.cap is None or length <= self.cap:
            return Merged([Example(row.source, whole)], length=length, warning=warning)
        kept, reason = self._fit_together(row, whole, self.cap)
        if _are_identical(kept):
            kept = ()
            reason = "identical within the length limit"
        lost = self._size(whole) - self._size(kept)
        if not kept:
            return Merged(dropped=reason, length=length, lost=lost)
        return Merged([Example(row.source, kept)], truncated=True, length=length, lost=max(lost, 0), warning=warning)

    def _sides(self, sides: Sequence[Conversation]) -> list[Merged]:
        """Whatever their length."""
        return list(map(replace(self, cap=None)._conversation, sides))

    def _fit_together(
        self, row: Preference, whole: tuple[TokenSequence, ...], cap: int
    ) -> tuple[tuple[TokenSequence, ...], str]:
        if self.options.overflow == Overflow.TRUNCATE:
            kept = tuple(self._cut(sequence, cap) for sequence in whole)
            return kept if all(sequence.targets for sequence in kept) else (), "prompt fills the length limit"
        if self.options.overflow != Overflow.TRUNCATE_PROMPT:
            return (), TOO_LONG

        def after(context: Sequence[Message]) -> tuple[TokenSequence, ...]:
            sides = self._sides(
                [side._replace(messages=(*context, *side.messages[row.shared :])) for side in row.sides]
            )
            return () if any(side.dropped for side in sides) else _sequences(sides)

        keep = self.options.keep_prompt
        context = shorten(row.prompt.messages, lambda short: all(len(s) <= cap for s in after(short)), keep)
        return after(context) if context else (), EVEN_SHORTENED

    def _cut(self, sequence: TokenSequence, cap: int) -> TokenSequence:
        return sequence.cut(cap)

    def _size(self, sequences: Sequence[TokenSequence]) -> int:
        return sum(sequence.targets for sequence in sequences)


@dataclass(frozen=True)
class RewardMerger(PreferenceMerger):
    """For a reward model, a side is all that `apply_chat_template` gives, and its last token is marked to be read."""

    def _conversation(self, row: Conversation) -> Merged:
        merged = super()._conversation(row)  # which finds anything that the template would lose
        if merged.dropped:
            return merged
        return merged._replace(examples=[Example(row.source, (self.sequence(row),))])

    def _require_images(self, source: str) -> None:
        raise InputError(f"{source} has an image, and a reward model takes none.\n  Use sft, dpo, kto or grpo.")

    def sequence(self, row: Conversation) -> TokenSequence:
        ids = led_by(self.renderer.leading_ids, self.tokens.encode(self.renderer.whole(self.chat(row, row.messages))))
        return self._cut(TokenSequence.of(ids, []), self.cap or len(ids))

    def _cut(self, sequence: TokenSequence, cap: int) -> TokenSequence:
        ids = sequence.ids[:cap]
        return TokenSequence(ids, (np.arange(len(ids)) == len(ids) - 1).astype(np.float32))

    def _size(self, sequences: Sequence[TokenSequence]) -> int:
        return sum(map(len, sequences))


def _sequences(sides: Sequence[Merged]) -> tuple[TokenSequence, ...]:
    sequences = tuple(sequence for side in sides for sequence in side.examples[0].sequences)
    if len(sequences) > len(sides):
        cause = "has an answer of several turns, and the chat template rewrites the earlier ones"
        raise UnfitError(cause, "Rate one turn, and put those before it in the prompt.")
    return sequences


def _are_identical(sequences: Sequence[TokenSequence]) -> bool:
    return len(sequences) == 2 and np.array_equal(sequences[0].ids, sequences[1].ids)
