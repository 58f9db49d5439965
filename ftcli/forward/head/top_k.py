"""Reads a teacher's likeliest tokens, and a student's divergence from a teacher that is known only by those.

Both distributions are summed into buckets: one for each listed token, and one for all the rest. The divergence between
the buckets is never more than that between the whole distributions, and equals it when every token is listed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ftcli.forward.head.chunks import Readout
from ftcli.forward.head.readouts import Distillation

NO_TOKEN = -1  # the id in a slot that lists no token
_NOTHING = -1e4  # the logit of an empty bucket. Its probability is 0, and unlike -inf it gives no NaN
_LEAST_REST = 1e-6  # a smaller remainder is lost in the rounding of the listed probabilities


class TopK(NamedTuple):
    """Some tokens that a teacher gives each target's place, with their log-probabilities. Both are [targets, slots]."""

    ids: NDArray[np.int32]
    log_probs: NDArray[np.float32]

    @classmethod
    def of(cls, places: Sequence[Mapping[int, float]], slots: int) -> "TopK":
        """Makes the arrays from each place's log-probabilities by token id."""
        ids = np.full((len(places), slots), NO_TOKEN, np.int32)
        log_probs = np.zeros((len(places), slots), np.float32)
        for row, listed in enumerate(places):
            ids[row, : len(listed)] = list(listed)
            log_probs[row, : len(listed)] = list(listed.values())
        return cls(ids, log_probs)

    @classmethod
    def joined(cls, parts: Sequence["TopK"]) -> "TopK":
        """Returns the rows of all the parts, in order."""
        return cls(np.concatenate([part.ids for part in parts]), np.concatenate([part.log_probs for part in parts]))

    @property
    def probabilities(self) -> NDArray[np.float64]:
        """Returns each slot's probability, which is 0 if it is empty."""
        return np.where(self.ids == NO_TOKEN, 0.0, np.exp(self.log_probs, dtype=np.float64))

    def buckets(self, vocabulary: int) -> NDArray[np.float32]:
        """Returns the logit of each slot and then of the rest, [targets, slots + 1]."""
        is_listed = self.ids != NO_TOKEN
        rest = np.log(np.maximum(1 - self.probabilities.sum(1), _LEAST_REST))
        rest[is_listed.sum(1) == vocabulary] = _NOTHING
        return np.column_stack([np.where(is_listed, self.log_probs, _NOTHING), rest]).astype(np.float32)


@dataclass(frozen=True)
class Likeliest(Readout):
    """Reads the k likeliest tokens of each place, and then the target's own token unless it is among them."""

    k: int
    temperature: float
    vocabulary: int  # ids from this on are the head's padding

    def read(self, logits: Tensor, ids: Tensor, *beside: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = (logits[:, : self.vocabulary] / self.temperature).log_softmax(-1)
        best = log_probs.topk(min(self.k, self.vocabulary)).indices
        is_among = (best == ids[:, None]).any(-1)
        listed = torch.cat([best, ids.masked_fill(is_among, NO_TOKEN)[:, None]], dim=1)
        # A score is one tensor, and fp32 holds any id below 2^24 exactly.
        return torch.stack([listed.float(), log_probs.gather(1, listed.clamp(min=0))], dim=1), is_among

    @staticmethod
    def unpacked(scores: NDArray[np.float32]) -> TopK:
        """Returns what `read` gave for a sequence's targets as a TopK."""
        return TopK(scores[:, 0].astype(np.int32), scores[:, 1].copy())


class FromTopK(Readout):
    """Reads a target's loss, and the divergence within it, over the buckets of a teacher's TopK."""

    def __init__(self, ids: Tensor, buckets: Tensor, vocabulary: int, loss: Distillation) -> None:
        self.columns = [ids, buckets]
        self.vocabulary = vocabulary
        self.loss = loss

    def read(self, logits: Tensor, ids: Tensor, *beside: Tensor) -> tuple[Tensor, Tensor]:
        listed, teacher = beside
        # Empty slots all point at one more column, which has no probability.
        student = F.pad(logits[:, : self.vocabulary] / self.loss.temperature, (0, 1), value=_NOTHING)
        listed = listed.masked_fill(listed == NO_TOKEN, self.vocabulary)
        rest = student.scatter(1, listed, _NOTHING).logsumexp(-1, keepdim=True)
        return self.loss.of(teacher, torch.cat([student.gather(1, listed), rest], dim=1), logits, ids)
