"""Tokenises the rows of classify, rerank and embed, and a reward model's rows for an encoder.

Every sequence is what `tokenizer(text)` or `tokenizer(first, second)` gives, so a saved model needs no template. Its
weights say where the model's output is read, and its columns hold what the loss and the metrics need.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcli.data.encode.merging import TOO_LONG, Merged, Merger, has_prompt
from ftcli.data.encode.preference_pairs import RewardMerger
from ftcli.data.encode.tokens import UnfitError
from ftcli.data.example import SECOND_TEXT, Example, TokenSequence
from ftcli.data.formats.conversation import Conversation, LabelledText, Query, Row
from ftcli.recipe.data import Overflow
from ftcli.recipe.trainers import Pooling

NO_LABEL = "no label"
NO_PASSAGE = "a query with no passage"
NO_POSITIVE = "a query with no positive passage"
NO_NEGATIVE = "a query with only one passage, so there is nothing to rank"
LACKING = (NO_LABEL, NO_PASSAGE, NO_POSITIVE)
_SHOWN = 300  # characters of a text, which are kept for the predictions


class Encoded(NamedTuple):
    """A text's tokens within the length limit, and how many it had before."""

    sequence: TokenSequence
    length: int


@dataclass(frozen=True)
class TextMerger(Merger):
    """Tokenises plain texts for a model that writes none. Each kind of row has a subclass."""

    def encode(self, *texts: str, **columns: Any) -> Encoded:
        """Tokenises a text or a pair. Over the limit, the longer text is cut, as the tokenizer does for any client."""
        self._escaped(list(texts), pre_rendered=True)  # which raises if the recipe must say what a special token is
        tokenizer = self.tokens.tokenizer
        as_text = self.options.special_tokens != "parse" and any(map(self.tokens.reserved.search, texts))
        options = {"split_special_tokens": as_text, "return_attention_mask": False, "verbose": False}
        encoding = tokenizer(*texts, **options)
        length = len(encoding["input_ids"])
        if self.cap and length > self.cap:
            encoding = tokenizer(*texts, truncation="longest_first", max_length=self.cap, **options)
        types = encoding.get("token_type_ids") or []
        if 1 in types:
            columns[SECOND_TEXT] = types.index(1)
        return Encoded(TokenSequence.read_at_end(encoding["input_ids"], **columns), length)

    def _fitted(self, source: str, encoded: Sequence[Encoded]) -> Merged:
        """Returns a row's sequences as one Example, unless one of them was too long and may not be cut."""
        length = max(item.length for item in encoded)
        lost = sum(item.length - len(item.sequence) for item in encoded)
        if lost and self.options.overflow != Overflow.TRUNCATE:
            return Merged(dropped=TOO_LONG, length=length, lost=sum(item.length for item in encoded))
        example = Example(source, tuple(item.sequence for item in encoded))
        return Merged([example], truncated=lost > 0, length=length, lost=lost)


def _known_as(name: str, text: str) -> dict[str, Any]:
    """Returns the columns that show a text, and that tell it from other texts whatever the tokenizer."""
    digest = hashlib.blake2b(text.encode(), digest_size=7).digest()
    return {name: text[:_SHOWN], f"{name}_id": int.from_bytes(digest)}


@dataclass(frozen=True)
class ClassMerger(TextMerger):
    """Tokenises a labelled text. The labels stay names, since the head's are known only once all rows are read."""

    def _merge(self, row: Row) -> Merged:
        assert isinstance(row, LabelledText)
        if any(message.blank for message in row.prompt.messages):
            return Merged(dropped="no text")
        if not (row.labels or row.is_list):
            return Merged(dropped=NO_LABEL)
        columns = {"text": "\n".join(row.texts)[:_SHOWN], "labels": row.labels}
        return self._fitted(row.source, [self.encode(*row.texts, **columns)])


@dataclass(frozen=True)
class RerankMerger(TextMerger):
    """Tokenises a query with each of its passages. The query comes first, so a decoder computes it once for all."""

    is_listwise: bool = False

    def _merge(self, row: Row) -> Merged:
        assert isinstance(row, Query)
        lack = _lack(row, needs_positive=self.is_listwise or not row.is_graded)
        if lack:
            return Merged(dropped=lack)
        if self.is_listwise and len(row.passages) < 2:
            return Merged(dropped=NO_NEGATIVE)
        if not self.is_listwise and max(row.relevance) > 1:
            fix = "Set trainer.loss to listwise, or bring the grades within 0 to 1 with data.map."
            raise UnfitError(f"has a relevance of {max(row.relevance):g}, and the pointwise loss takes 0 to 1", fix)
        query = _known_as("query", row.text)
        encoded = [
            self.encode(row.text, passage, relevance=grade, **query, **_known_as("passage", passage))
            for passage, grade in zip(row.passages, row.relevance, strict=True)
        ]
        return self._fitted(row.source, encoded)


@dataclass(frozen=True)
class EmbedMerger(TextMerger):
    """Tokenises a query and then each of its passages, alone and after its prompt. The weights are the pooling."""

    pooling: Pooling = Pooling.MEAN
    query_prompt: str = ""
    passage_prompt: str = ""
    pools_prompt: bool = True

    def query(self, text: str) -> Encoded:
        """Tokenises a text as a query."""
        return self._pooled(self.query_prompt, text, _known_as("query", text))

    def passage(self, text: str, relevance: float = 0) -> Encoded:
        """Tokenises a text as a passage."""
        return self._pooled(self.passage_prompt, text, _known_as("passage", text) | {"relevance": relevance})

    def _merge(self, row: Row) -> Merged:
        assert isinstance(row, Query)
        lack = _lack(row, needs_positive=True)
        if lack:
            return Merged(dropped=lack)
        return self._fitted(row.source, [self.query(row.text), *map(self.passage, row.passages, row.relevance)])

    def _pooled(self, prompt: str, text: str, columns: dict[str, Any]) -> Encoded:
        sequence, length = self.encode(prompt + text)
        skipped = 0
        if prompt and not self.pools_prompt:
            ids = self.encode(prompt).sequence.ids
            skipped = min(len(ids) - (ids[-1] in self.tokens.special_ids), len(sequence) - 1)
        weights = pooling_weights(self.pooling, len(sequence), skipped)
        return Encoded(TokenSequence(sequence.ids, weights, columns), length)


def pooling_weights(pooling: Pooling, length: int, skipped: int) -> NDArray[np.float32]:
    """Returns each token's share in a text's vector. The first `skipped` tokens have none."""
    places = np.arange(length)
    weights = {
        Pooling.MEAN: np.ones(length),
        Pooling.WEIGHTED_MEAN: places + 1,
        Pooling.FIRST_TOKEN: places == skipped,
        Pooling.LAST_TOKEN: places == length - 1,
    }[pooling] * (places >= skipped)
    return np.asarray(weights / weights.sum(), np.float32)


def _lack(row: Query, needs_positive: bool) -> str:
    """Returns the reason for dropping a query's row, or nothing if it can be used."""
    if row.prompt.messages[0].blank:
        return "no text"
    if needs_positive and not any(row.relevance):
        return NO_POSITIVE
    return "" if row.passages else NO_PASSAGE


@dataclass(frozen=True)
class EncoderRewardMerger(RewardMerger, TextMerger):
    """Tokenises a reward model's pairs for an encoder. The answer is the second text, and all before it the first."""

    def _conversation(self, row: Conversation) -> Merged:
        *context, answer = row.messages
        if answer.blank:
            return Merged(dropped="no answer")
        if not has_prompt(context):
            return Merged(dropped="no prompt")
        return Merged([Example(row.source, (self.sequence(row),))])

    def sequence(self, row: Conversation) -> TokenSequence:
        if row.images:
            self._require_images(row.source)
        if row.tools or any(message.calls or message.reasoning for message in row.messages):
            raise UnfitError("has tools or reasoning, which an encoder has no template for", "Give a decoder.")
        *context, answer = (message.content for message in row.messages)
        return self.encode("\n\n".join(context), answer).sequence

    def _fit_together(self, row: Any, whole: tuple[TokenSequence, ...], cap: int) -> tuple[Any, str]:
        if self.options.overflow == Overflow.TRUNCATE:
            return tuple(map(self.sequence, row.sides)), ""
        return super()._fit_together(row, whole, cap)
