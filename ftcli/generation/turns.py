"""This module reads a sample as a turn of a conversation, and joins a rollout's turns into sequences to train on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ftcli.data.encode.merging import Merger
from ftcli.data.encode.replies.reader import Reply, ReplyReader
from ftcli.data.encode.tokens import Tokens
from ftcli.data.example import ROUTES, UNKNOWN_ROUTE, TokenSequence
from ftcli.generation.routes import fill_routes
from ftcli.generation.types import Ids, Sample

SAMPLED = "sampled"  # the column with the sampler's log-probability of each target
LIKELIEST = "likeliest"  # the column with the sampler's likeliest tokens for each target
_PROMPT_END = 64  # tokens, which hold all that opens the assistant's turn


class Turn(NamedTuple):
    """A turn is one prompt and the model's sample after it, as tokens, as text, and split into its parts."""

    prompt: Ids
    sample: Sample
    text: str
    reply: Reply


class TurnReader(NamedTuple):
    """This decodes a model's samples."""

    tokens: Tokens
    replies: ReplyReader

    @classmethod
    def of(cls, merger: Merger) -> "TurnReader":
        return cls(merger.tokens, merger.renderer.replies)

    def read(self, prompt: Ids, sample: Sample) -> Turn:
        """Decodes a sample, and splits the text into its reasoning, answer and calls."""
        text = self.text(prompt, sample)
        return Turn(prompt, sample, text, self.replies.read(self.opening(prompt), text))

    def opening(self, prompt: Ids) -> str:
        """Returns as much of a prompt's end as reading a reply needs."""
        return self.tokens.decode(prompt[-_PROMPT_END:].tolist())

    def text(self, prompt: Ids, sample: Sample) -> str:
        """Returns a sample's text, without its stop token."""
        return self.text_of(prompt, sample.ids[:-1] if sample.stopped else sample.ids)

    def text_of(self, prompt: Ids, ids: Sequence[int]) -> str:
        """Returns the text of tokens that follow a prompt, without any ids that the tokenizer does not have."""
        return self.tokens.decode_after(int(prompt[-1]), [token for token in ids if token < self.tokens.size])


def sequences_of(turns: Sequence[Turn]) -> tuple[TokenSequence, ...]:
    """Returns the turns as sequences in which each sampled token is a target exactly once.

    A turn whose prompt continues the end of a sequence joins that sequence. Any other turn starts a sequence, and the
    prefix tree shares what it has in common with the others.
    """
    chains: list[list[Turn]] = []
    for turn in turns:
        chain = next((chain for chain in reversed(chains) if _continues(turn, chain[-1])), None)
        if chain:
            chain.append(turn)
        else:
            chains.append([turn])
    return tuple(map(_joined, chains))


def _ids_of(turn: Turn) -> Ids:
    return np.concatenate([turn.prompt, np.array(turn.sample.ids, np.int32)])


def _continues(turn: Turn, earlier: Turn) -> bool:
    ids = _ids_of(earlier)
    return np.array_equal(ids, turn.prompt[: len(ids)])


def _joined(chain: list[Turn]) -> TokenSequence:
    """Returns the sequence of turns that continue one another, with columns for what the sampler has recorded."""
    ids = _ids_of(chain[-1])
    weights = np.zeros(len(ids), np.float32)
    for turn in chain:
        weights[len(turn.prompt) : len(turn.prompt) + len(turn.sample.ids)] = 1
    samples = [turn.sample for turn in chain]
    columns: dict[str, Any] = {SAMPLED: np.concatenate([sample.log_probs for sample in samples])}
    if samples[0].likeliest:
        columns[LIKELIEST] = [place for sample in samples for place in sample.likeliest]
    recorded = [sample.routes for sample in samples if sample.routes is not None]
    if recorded:
        columns[ROUTES] = np.full((len(ids), *recorded[0].shape[1:]), UNKNOWN_ROUTE, np.int16)
        for routes in reversed(recorded):  # a token that was computed again keeps its first route
            fill_routes(columns[ROUTES], routes)
    return TokenSequence(ids, weights, columns)
