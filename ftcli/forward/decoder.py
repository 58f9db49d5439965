"""A model's logits for one token after another, with each prompt computed and remembered once for its whole group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import tree_batch
from ftcli.forward.branches import path_to
from ftcli.forward.kv_cache import KeyValueCache
from ftcli.forward.mixers import Memory
from ftcli.forward.scorer import Scorer
from ftcli.forward.transfer import on_device


class Decoder:
    """Rows that go on from some prompts. It works only within a job of the Scorer."""

    def __init__(self, scorer: Scorer, prompts: Sequence[NDArray[np.int32]], counts: Sequence[int], most: int) -> None:
        """`counts` rows go on from each prompt, for at most `most` tokens."""
        self.scorer = scorer
        self._tree = tree_batch([_unscored(prompt) for prompt in prompts])
        assert self._tree.ends is not None and self._tree.lasts is not None
        self._paths = [path_to(last, self._tree.ends) for last in self._tree.lasts]
        self._cache = KeyValueCache(self._paths, counts, most, scorer.device)
        self.memory = Memory(np.repeat(np.arange(len(prompts)), counts).tolist())
        self.computed_tokens = 0

    def start(self) -> Tensor:
        """The logits of each row's first token, [rows, vocabulary]."""
        inputs = self.scorer.inputs(self._tree, self.memory) | {"ftcli_cache": self._cache}
        logits = self._logits(inputs, [path[-1] for path in self._paths])
        return logits[on_device(self.memory.prompt_of_row, self.scorer.device)]

    def keep(self, going: list[bool]) -> list[int]:
        """Drops the other rows. Returns the old number of each row that is left."""
        kept = self._cache.keep(going)
        if len(kept) < len(going) and self.memory.states:
            self.memory.keep(on_device(kept, self.scorer.device, torch.int64))
        return kept

    def step(self, ids: Tensor) -> Tensor:
        """The logits after one more token in each row."""
        self.scorer.mixers.branches = None
        self.scorer.mixers.memory = self.memory
        inputs = {"input_ids": ids[None], "position_ids": self._cache.advance()[None], "ftcli_cache": self._cache}
        return self._logits(inputs | {"attention_mask": torch.ones_like(ids[None])}, range(len(ids)))

    def idle(self) -> None:
        """A pass over nothing. A sharded model's other ranks need this one's part in every pass."""
        self.scorer.head(self.scorer.inputs(tree_batch([_unscored(np.zeros(1, np.int32))])), np.zeros(1, np.int64))

    def _logits(self, inputs: dict[str, Any], at: Sequence[int]) -> Tensor:
        self.computed_tokens += inputs["input_ids"].numel()
        head = self.scorer.head(inputs, np.array(at))
        return head.logits(*head.inputs)


def _unscored(ids: NDArray[np.int32]) -> Example:
    return Example("", (TokenSequence(ids, np.zeros(len(ids), np.float32)),))
