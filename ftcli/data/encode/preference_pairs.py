"""Turns a pair or a labelled row into an Example, with one sequence for each side over one prompt."""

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
    """Tokenises pairs and labelled rows for dpo and kto. Each side is what sft would train."""

    def _merge(self, row: Row) -> Merged:
        assert isinstance(row, Preference)
        if len(row.sides) == 2 and any(side.messages[row.shared].role != "assistant" for side in row.sides):
            return Merged(dropped="the two sides have different prompts")
        sides = self._sides(row.sides)
        reason = max(side.dropped for side in sides)
        if reason:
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
        """Tokenises each side whole, without the length limit."""
        return list(map(replace(self, cap=None)._conversation, sides))

    def _fit_together(
        self, row: Preference, whole: tuple[TokenSequence, ...], cap: int
    ) -> tuple[tuple[TokenSequence, ...], str]:
        """Fits all sides within `cap` tokens, over the same prompt. If it returns none, the text is the reason."""
        if self.options.overflow == Overflow.TRUNCATE:
            kept = tuple(self._cut(sequence, cap) for sequence in whole)
            if not all(sequence.targets for sequence in kept):
                kept = ()
            return kept, "prompt fills the length limit"
        if self.options.overflow != Overflow.TRUNCATE_PROMPT:
            return (), TOO_LONG

        def after(context: Sequence[Message]) -> tuple[TokenSequence, ...]:
            chats = [side._replace(messages=(*context, *side.messages[row.shared :])) for side in row.sides]
            sides = self._sides(chats)
            if any(side.dropped for side in sides):
                return ()
            return _sequences(sides)

        def fits(context: Sequence[Message]) -> bool:
            return all(len(sequence) <= cap for sequence in after(context))

        context = shorten(row.prompt.messages, fits, self.options.keep_prompt)
        kept = after(context) if context else ()
        return kept, EVEN_SHORTENED

    def _cut(self, sequence: TokenSequence, cap: int) -> TokenSequence:
        return sequence.cut(cap)

    def _size(self, sequences: Sequence[TokenSequence]) -> int:
        """Counts the tokens that would be a loss if they were cut off."""
        return sum(sequence.targets for sequence in sequences)


@dataclass(frozen=True)
class RewardMerger(PreferenceMerger):
    """Tokenises pairs for a reward model.

    A side is all that `apply_chat_template` gives. Its last token has the weight 1, since the reward is read there.
    """

    def _conversation(self, row: Conversation) -> Merged:
        merged = super()._conversation(row)  # which finds anything that the template would lose
        if merged.dropped:
            return merged
        return merged._replace(examples=[Example(row.source, (self.sequence(row),))])

    def _require_images(self, source: str) -> None:
        raise InputError(f"{source} has an image, and a reward model takes none.\n  Use sft, dpo, kto or grpo.")

    def sequence(self, row: Conversation) -> TokenSequence:
        """Returns a conversation's tokens within the length limit, with the last marked to be read."""
        ids = led_by(self.renderer.leading_ids, self.tokens.encode(self.renderer.whole(self.chat(row, row.messages))))
        return self._cut(TokenSequence.of(ids, []), self.cap or len(ids))

    def _cut(self, sequence: TokenSequence, cap: int) -> TokenSequence:
        return TokenSequence.read_at_end(sequence.ids[:cap])

    def _size(self, sequences: Sequence[TokenSequence]) -> int:
        return sum(map(len, sequences))


def _sequences(sides: Sequence[Merged]) -> tuple[TokenSequence, ...]:
    """Returns the one sequence of each side. Raises an UnfitError if a side has several."""
    sequences = tuple(sequence for side in sides for sequence in side.examples[0].sequences)
    if len(sequences) > len(sides):
        cause = "has an answer of several turns, and the chat template rewrites the earlier ones"
        raise UnfitError(cause, "Rate one turn, and put those before it in the prompt.")
    return sequences


def _are_identical(sequences: Sequence[TokenSequence]) -> bool:
    return len(sequences) == 2 and np.array_equal(sequences[0].ids, sequences[1].ids)
