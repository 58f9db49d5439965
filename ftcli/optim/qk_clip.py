"""QK-Clip (Kimi K2): after each update, a head whose largest logit S was above tau is scaled by gamma = tau / S.

Its query and its key get sqrt(gamma) each. A key that heads share is left alone, and the query gets all of gamma. Under
a query norm the projection's scale is lost, so the norm's gain takes gamma; a gain that heads share takes the smallest.

Layers are found by name. Before step 1 they are seen to scale each head's logits as intended, or the run is refused.
"""

import copy
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ftcli.errors import InputError
from ftcli.forward.max_logits import Heads, MaxLogits
from ftcli.forward.scorer import Scorer
from ftcli.forward.transfer import on_device
from ftcli.model.structure import LINEAR, shape_of
from ftcli.model.weight_roles import outputs_of
from ftcli.optim.two_stage import WEIGHT, Store

_NORM = r"(q|query)_(layer_?)?norm"
_QUERY = r"q_b_proj|q_proj|query|wq"
_KEY = r"k_proj|key|wk"


@dataclass(frozen=True)
class _Lever:
    """A layer whose outputs scale a head's logits."""

    layer: Any
    shape: torch.Size  # of one token's outputs
    rows: Tensor | None  # each head's outputs, [heads, width]; None if every head has them all
    power: float = 1.0
    offset: float = 0.0  # Gemma's norms multiply by 1 + weight

    def factors(self, gamma: Tensor) -> Tensor:
        if self.rows is None:
            return gamma.min().expand(self.shape)
        return torch.ones(self.shape.numel()).index_put_((self.rows,), gamma[:, None] ** self.power).view(self.shape)

    def pull(self, store: Store, gamma: Tensor) -> None:
        for name, parameter in self.layer.named_parameters(recurse=False):
            value = store.read(parameter)
            factors = on_device(self.factors(gamma).contiguous(), value.device)
            factors = factors[:, None] if name == "weight" and isinstance(self.layer, nn.Linear) else factors
            store.write(parameter, WEIGHT, value * factors + (factors - 1) * (self.offset * (name == "weight")))


class QkClip:
    """Finds the weights that scale each head's logits, and scales them after a step."""

    def __init__(self, scorer: Scorer, tau: float, probe: Callable[[], object]) -> None:
        """`probe` runs a batch through the model."""
        if scorer.path.layout != "tree":
            raise _refusal("logits are measured on the prefix tree, which does not suit this run")
        self.max_logits = scorer.max_logits
        self.tau = tau
        names = {module: name for name, module in scorer.model.named_modules()}
        _measured(self.max_logits, probe)
        if not self.max_logits.heads:
            raise _refusal("it has no attention layers")
        self.levers = {m: _levers(scorer.model, names[m], m, heads) for m, heads in self.max_logits.heads.items()}
        if failed := self._unproven(probe):
            raise _refusal(f"nothing that is known in {names[failed[0]]} scales each head's logits")

    @property
    def by_layer(self) -> bool:
        """Whether heads are scaled together."""
        return any(lever.rows is None for levers in self.levers.values() for lever in levers)

    @torch.no_grad()
    def apply(self, store: Store) -> dict[str, float]:
        """Clips by the peaks of the step just taken, over all ranks, and returns what to log."""
        own = [self.max_logits.largest[module] for module in self.levers] if self.max_logits.largest else []
        own = list(torch.cat(own).cpu().split([len(peak) for peak in own])) if own else []  # in one copy
        seen = [max_logits for max_logits in store.ranks.gather(own) if max_logits]
        max_logits = [torch.stack(layer).amax(0) for layer in zip(*seen, strict=True)]
        for levers, peak in zip(self.levers.values(), max_logits, strict=False):
            for lever in levers if peak.max() > self.tau else ():
                lever.pull(store, torch.where(peak > self.tau, self.tau / peak, 1.0))
        clipped = {"clipped_heads": sum(int((peak > self.tau).sum()) for peak in max_logits)}
        return ({"max_attention_logit": float(torch.cat(max_logits).max())} if max_logits else {}) | clipped

    def _unproven(self, probe: Callable[[], object]) -> list[nn.Module]:
        """Scales the levers' outputs, and replays each attention's first result so that later layers see no change."""
        rng = torch.Generator().manual_seed(0)
        results = dict[nn.Module, Any]()
        # Powers of four and their roots scale exactly, in any precision.
        gammas = {m: 0.25 ** torch.randint(1, 4, [h.queries], generator=rng) for m, h in self.max_logits.heads.items()}

        def scale(factors: Tensor, _: nn.Module, __: object, output: Tensor) -> Tensor:
            return output * factors.to(output)

        with ExitStack() as hooks:
            for module in self.levers:
                hooks.enter_context(module.register_forward_hook(lambda m, _, output: results.setdefault(m, output)))
            before = _measured(self.max_logits, probe)
            for module, levers in self.levers.items():
                for lever in levers:
                    factors = lever.factors(gammas[module])
                    hooks.enter_context(lever.layer.register_forward_hook(partial(scale, factors)))
                    gammas[module] = gammas[module].min() if lever.rows is None else gammas[module]
            after = _measured(self.max_logits, probe)
        return [m for m in self.levers if not torch.allclose(after[m], before[m] * gammas[m], 0.02, 1e-4)]


@torch.no_grad()
def _measured(max_logits: MaxLogits, probe: Callable[[], object]) -> dict[nn.Module, Tensor]:
    max_logits.largest.clear()
    with max_logits.measuring():
        probe()
    return {module: peak.cpu() for module, peak in max_logits.largest.items()}


def _levers(model: Any, name: str, attention: nn.Module, heads: Heads) -> list[_Lever]:
    children = {leaf: child for leaf, child in attention.named_children() if hasattr(child, "weight")}
    every = torch.arange(heads.queries * heads.width).view(heads.queries, -1)
    if norm := next((child for leaf, child in children.items() if re.fullmatch(_NORM, leaf)), None):
        if norm.weight is None:
            return []
        shape = shape_of(norm.get_parameter("weight"))
        return [_Lever(norm, shape, every if shape.numel() == every.numel() else None, offset=_offset(norm, shape))]
    found: dict[str, tuple[nn.Module, torch.Size, Tensor]] = {}
    for leaf, layer in ((leaf, child) for leaf, child in children.items() if isinstance(child, LINEAR)):
        outputs = outputs_of(model, f"{name}.{leaf}", layer)
        size = shape_of(layer.weight)[outputs.axis]
        if outputs.pieces:
            made = dict(zip((_QUERY, _KEY), outputs.indices(), strict=False))
        else:
            made = {role: torch.arange(size) for role in (_QUERY, _KEY) if re.fullmatch(role, leaf)}
        found |= {role: (layer, torch.Size([size]), rows) for role, rows in made.items() if len(rows) == every.numel()}
    used = [_QUERY, _KEY] if _KEY in found and heads.keys == heads.queries else [_QUERY]
    parts = [found[role] for role in used if _QUERY in found]
    return [_Lever(layer, shape, rows.view_as(every), 1 / len(used)) for layer, shape, rows in parts]


def _offset(norm: nn.Module, shape: torch.Size) -> float:
    """Whether a norm still lets its input through when its weights are zero."""
    blank = copy.copy(norm)
    blank._parameters = {
        name: None if old is None else nn.Parameter(torch.zeros(shape)) for name, old in norm._parameters.items()
    }
    return float(bool(type(norm).forward(blank, torch.arange(float(shape.numel())).view(shape)).any()))


def _refusal(reason: str) -> InputError:
    return InputError(f"optimizer.type: muon_clip cannot bound this model's attention logits: {reason}.\n  Write muon.")
