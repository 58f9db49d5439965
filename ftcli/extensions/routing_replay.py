"""Routing replay: in training, each token goes to the experts that the sampler gave it to.

A router takes the top k of its scores. Rounding, or an update since the token was sampled, can change that choice, and
the token's probability then jumps. Here only the choice is replayed. The experts' weights still come from the router's
present scores, so the router has a gradient.

Routers differ from family to family, but nearly all choose by one call of `topk`. That call is intercepted.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftcli.data.branches import path_to
from ftcli.data.example import ROUTES, UNKNOWN_ROUTE, Example
from ftcli.data.packing import Batch, tree_batch
from ftcli.forward.context import ForwardContext
from ftcli.forward.extension import Extension
from ftcli.forward.probe import Probe
from ftcli.forward.transfer import on_device
from ftcli.forward.verify import Optimization
from ftcli.model.patching import forward_of, replace_forward
from ftcli.model.structure import expert_count, experts_per_token, has_stacked_experts, text_blocks

_NEEDED = ("prefix_tree", "chunked_head")


class RoutingReplay(Extension):
    """Records the routers' choices while sampling, and imposes a sequence's ROUTES column on any other pass."""

    blocks = {  # noqa: RUF012
        "compile": "the routers' choices are intercepted",
        "carried_prefix": "a prefix's routes come with its sequences",
    }

    def attach(self, model: Any, device: torch.device) -> None:
        """Wraps the module around each layer's experts, which also has their router."""
        self._context: ForwardContext | None = None
        self._imposed: Tensor | None = None  # [tokens, layers with experts, chosen]
        self._shape = expert_count(model.config), experts_per_token(model.config)
        self._blocks = text_blocks(model)
        self._with_experts: list[int] = []  # the numbers of those blocks
        for number, block in enumerate(self._blocks):
            holders = (part for part in block.modules() if any(map(has_stacked_experts, part.children())))
            holder = next(holders, None)
            if holder:
                replace_forward(holder, partial(self._forward, forward_of(holder), len(self._with_experts)))
                self._with_experts.append(number)

    def optimizations(self) -> Sequence[Optimization]:
        message = "trainer.replay_routing: this model's routing cannot be replayed, because {}.\n  Remove the key."
        return [Optimization("routing_replay", "", self._check, on_fault="error", message=message)]

    def _check(self, probe: Probe) -> str:
        """Checks that imposing the routers' own choices changes nothing, and that imposing others does."""
        scorer = probe.scorer
        if not self._with_experts:
            return "it has no experts of the usual kind"
        if not all(name in scorer.optimizations for name in _NEEDED):
            return "it cannot use the prefix tree"
        if getattr(scorer.config, "topk_method", None) == "group_limited_greedy":
            return "its routers give no weight to an expert outside the groups that they choose"
        (sequence,) = probe.examples[0].sequences

        def scores(routes: Any) -> Tensor:
            batch = tree_batch([Example("", (sequence.having(**{ROUTES: routes}),))])
            log_probs: Tensor = scorer(batch).log_probs
            return log_probs

        free = scores(np.full((len(sequence), len(self._with_experts), self._shape[1]), UNKNOWN_ROUTE))
        chosen = list(scorer.context.chosen_experts.values()) if scorer.context else []
        if len(chosen) != len(self._with_experts):
            return "its routers do not choose by the top scores"
        routes = torch.stack(chosen, 1).cpu().numpy()
        same, other = scores(routes), scores((routes + 1) % self._shape[0])
        is_replayed = bool((same - free).abs().sum() < (other - free).abs().sum() / 2)
        return probe.share("" if is_replayed else "imposing other experts does not change its result")

    def before_forward(self, context: ForwardContext) -> None:
        batch = context.batch
        has_routes = batch is not None and any(ROUTES in sequence.columns for sequence in batch.sequences)
        self._context = context if has_routes or context.recurrent_states is not None else None
        self._imposed = None
        if batch and has_routes:
            self._imposed = on_device(self._routes_in_tree(batch), context.device, torch.int64)

    def _routes_in_tree(self, batch: Batch) -> Any:
        """Returns the routes of the tree's tokens, from those of its sequences, which agree on shared prefixes."""
        assert batch.ends is not None and batch.lasts is not None
        routes = np.full((len(batch.ends), len(self._with_experts), self._shape[1]), UNKNOWN_ROUTE)
        for sequence, last in zip(batch.sequences, batch.lasts, strict=True):
            recorded = sequence.columns[ROUTES]
            if recorded.shape[1] == len(self._blocks):  # vLLM has a place for the dense layers too
                recorded = recorded[:, self._with_experts]
            routes[path_to(last, batch.ends)] = recorded
        return routes

    def _forward(self, forward: Callable[..., Any], layer: int, *args: Any, **kwargs: Any) -> Any:
        if self._context is None:
            return forward(*args, **kwargs)
        with _InterceptedChoice(self._shape, partial(self._choose, self._context, layer)):
            return forward(*args, **kwargs)

    def _choose(self, context: ForwardContext, layer: int, own_choice: Tensor) -> Tensor:
        """Returns the experts that each token goes to, [tokens, chosen], and records them."""
        chosen = own_choice
        if self._imposed is not None:
            imposed = self._imposed[:, layer]
            chosen = torch.where(imposed == UNKNOWN_ROUTE, own_choice, imposed)
        context.chosen_experts[layer] = chosen
        return chosen


class _InterceptedChoice(TorchFunctionMode):
    """Within this, `topk` over the experts' scores returns the experts that `choose` makes of its own result."""

    def __init__(self, shape: tuple[int, int], choose: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._experts, self._per_token = shape
        self._choose = choose

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        scores = args[0]
        if scores.shape[1:] != (self._experts,) or result.indices.shape[1:] != (self._per_token,):
            return result  # such as a choice among groups of experts
        chosen = self._choose(result.indices)
        return type(result)((scores.gather(1, chosen), chosen))
