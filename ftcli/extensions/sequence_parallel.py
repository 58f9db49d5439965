"""Sequence parallelism (Ulysses): a group of ranks shares one micro-batch, and each computes a slice of its tokens.

Only attention looks from one token to another. Around it the ranks exchange queries, keys and values, so that each rank
has all the tokens for some of the heads. The tree is then whole, and attention works as it does on one rank.

Each rank scores the targets that its tokens predict. All ranks get every score and compute the same loss, but a rank's
gradient goes back only through the scores that it computed. So the sum over ranks is the gradient of one process.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ftcli.data.packing import Targets
from ftcli.engines.ranks import Ranks
from ftcli.forward.attention.plan import Attend, AttentionCall, AttentionPlan
from ftcli.forward.context import ForwardContext
from ftcli.forward.extension import Extension
from ftcli.forward.probe import Probe
from ftcli.forward.tolerances import TOLERANCES, score_size, scores_fault
from ftcli.forward.verify import Optimization
from ftcli.model.positions import rope_depends_on_length
from ftcli.model.structure import setting, token_mixers

_NAME = "sequence_parallel"
_PADDING = {"input_ids": 0, "position_ids": 0, "attention_mask": 1}  # for each of the model's per-token arguments


class SequenceParallel(Extension):
    """Splits each micro-batch's tokens among `size` neighbouring ranks."""

    blocks = {"carried_prefix": "the ranks share each pass's tokens"}  # noqa: RUF012

    def __init__(self, size: int, ranks: Ranks) -> None:
        self.ranks_per_batch = self._size = size
        self._rank = ranks.rank % size  # within the group
        self._ranks = ranks

    def attach(self, model: Any, device: torch.device) -> None:
        self._model_name = type(model).__name__
        self._group = self._ranks.subgroup(self._size)

    def optimizations(self) -> Sequence[Optimization]:
        message = f"engine.sequence_parallel: {self._model_name} cannot split a sequence across processes: {{}}."
        message += "\n  Remove the key, and set trainer.activation_checkpointing to offloaded."
        return [Optimization(_NAME, "", self._check, on_fault="error", message=message)]

    def _check(self, probe: Probe) -> str:
        """Compares the group's scores with one rank's. First it rules out what a short probe would miss or hang on."""
        scorer = probe.scorer
        obstacles = {
            "it has recurrent or convolutional layers": token_mixers(scorer.model),
            "it does not take the prefix tree": "prefix_tree" not in scorer.optimizations,
            f"it has fewer than {self._size} heads": setting(scorer.config, "num_attention_heads") < self._size,
            "its RoPE changes with the length of a pass": rope_depends_on_length(scorer.config),
            "its attention changes with a token's place": getattr(scorer.config, "attn_temperature_tuning", False),
        }
        for reason, holds in obstacles.items():
            if holds:
                return reason
        with probe.using(scorer.optimizations.names - {_NAME}):
            alone = scorer(probe.batch()).log_probs
        tolerance = TOLERANCES[scorer.compute_dtype].ranks * score_size(alone)
        return probe.share(scores_fault(scorer(probe.batch()).log_probs, alone, tolerance))

    def before_forward(self, context: ForwardContext) -> None:
        """Cuts the model's inputs and the targets down to this rank's slice of the tokens."""
        if _NAME not in context.optimizations or context.targets is None:  # each rank samples by itself
            return
        assert context.attention is not None
        # Every rank gets equally many tokens, so the last may reach beyond the batch, into padding.
        count = -(-len(context.attention.ends) // self._size)
        context.token_range = tokens = slice(self._rank * count, (self._rank + 1) * count)
        for name, padding in _PADDING.items():
            context.model_kwargs[name] = F.pad(context.model_kwargs[name], (0, self._size), value=padding)[:, tokens]
        context.targets, context.target_range = _local_targets(context.targets, tokens)
        context.attention.wrappers.insert(0, self._attend)  # outermost, so that the other wrappers see every token

    def after_forward(self, context: ForwardContext) -> None:
        """Joins the group's scores, so that each rank has those of the whole micro-batch."""
        if context.batch is None or context.token_range is None:
            return
        targets = context.batch.targets
        local = _target_range(targets, context.token_range)

        def joined(values: Tensor) -> Tensor:
            if not values.ndim:  # it is a weighted sum already
                return self._sum(values)
            padding = (0, 0) * (values.ndim - 1) + (local.start, len(targets.ids) - local.stop)
            placed = F.pad(values[: local.stop - local.start].float(), padding)
            return self._sum(placed).to(values.dtype)

        context.scores = tuple(map(joined, context.scores))

    def _sum(self, local: Tensor) -> Tensor:
        """Returns the sum over the group. Its gradient goes only to this rank's term."""
        total = local.detach().clone()
        dist.all_reduce(total, group=self._group)
        return total + (local - local.detach())

    def _attend(self, attend: Attend, call: AttentionCall, plan: AttentionPlan) -> Tensor:
        """Wraps attention: it trades this rank's tokens for its heads, attends, and trades the result back."""
        query, key, value = call.query, call.key, call.value
        queries_per_key = query.shape[1] // key.shape[1]
        copies = _copies_of_keys(key.shape[1], queries_per_key, self._size)
        if copies > 1:
            key, value = (x.repeat_interleave(copies, dim=1) for x in (key, value))
        key_heads = [len(part) for part in np.array_split(range(key.shape[1]), self._size)]  # for each rank
        heads = [count * queries_per_key // copies for count in key_heads]

        tokens = len(plan.ends)
        first = sum(heads[: self._rank])
        local_call = call._replace(
            query=self._gather_tokens(query, heads)[:, :, :tokens],
            key=self._gather_tokens(key, key_heads)[:, :, :tokens],
            value=self._gather_tokens(value, key_heads)[:, :, :tokens],
            sinks=None if call.sinks is None else call.sinks[first : first + heads[self._rank]],
            first_head=first,
        )
        padding = self._size * query.shape[2] - tokens
        return self._gather_heads(F.pad(attend(local_call, plan), (0, 0, 0, 0, 0, padding)), heads)

    def _gather_tokens(self, x: Tensor, heads: list[int]) -> Tensor:
        """Turns [1, heads, this rank's tokens, dim] into [1, this rank's heads, tokens, dim]."""
        from_each = self._exchange(x[0], heads, [heads[self._rank]] * self._size).unflatten(0, (self._size, -1))
        result: Tensor = from_each.transpose(0, 1).flatten(1, 2)[None]
        return result

    def _gather_heads(self, x: Tensor, heads: list[int]) -> Tensor:
        """Turns [1, tokens, this rank's heads, dim] into [1, this rank's tokens, heads, dim]."""
        for_each = x[0].unflatten(0, (self._size, -1)).transpose(1, 2).flatten(0, 1)
        result: Tensor = self._exchange(for_each, [heads[self._rank]] * self._size, heads).transpose(0, 1)[None]
        return result.contiguous()

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Any:
        return _AllToAll.apply(rows, sent, received, self._group)  # type: ignore[no-untyped-call]


def _target_range(targets: Targets, tokens: slice) -> slice:
    """Returns where the targets that these tokens predict are among all targets, which are ordered by source."""
    return slice(*np.searchsorted(targets.source, [tokens.start, tokens.stop]).tolist())


def _local_targets(targets: Targets, tokens: slice) -> tuple[Targets, slice]:
    """Returns the targets that these tokens predict, and where they are among all targets."""
    local = _target_range(targets, tokens)
    if local.start == local.stop:  # this rank's backward pass must still run with the others', so it gets a dummy
        zero = np.zeros(1, np.int64)
        return Targets(zero, targets.ids[:1], zero, np.zeros(1, np.float32), zero), slice(0, 1)
    kept = {name: getattr(targets, name)[local] for name in ("ids", "sequence", "weights", "order")}
    return replace(targets, source=targets.source[local] - tokens.start, **kept), local


def _copies_of_keys(key_heads: int, queries_per_key: int, ranks: int) -> int:
    """Returns how often to repeat each key head: so that the ranks get equally many, or else so that each gets one."""
    divisors = [copies for copies in range(1, queries_per_key + 1) if queries_per_key % copies == 0]
    enough = [copies for copies in divisors if key_heads * copies >= ranks]
    return next((copies for copies in enough if key_heads * copies % ranks == 0), enough[0])


class _AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to each rank r, and receives `received[r]` from it. Gradients go the other way."""

    @staticmethod
    def forward(context: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        context.way_back = received, sent, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, *context.way_back), None, None, None


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return result
