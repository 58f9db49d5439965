"""QK-Clip (Kimi K2): after each update, a head whose largest logit S was above tau is scaled by gamma = tau / S.

Its query and its key get sqrt(gamma) each. A key that heads share is left alone, and the query gets all of gamma. Under
a query norm the projection's scale is lost, so the norm's gain takes gamma; a gain that heads share takes the smallest.

Layers are found by name. Before step 1 they are seen to scale each head's logits as intended, or the run is refused.
"""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ftcli.errors import InputError
from ftcli.forward.attention.dispatch import pad_queries
from ftcli.forward.attention.plan import Attend, AttentionCall, AttentionPlan
from ftcli.forward.context import ForwardContext, Measurements
from ftcli.forward.extension import Extension, UpdateParameter
from ftcli.forward.probe import Probe
from ftcli.forward.tolerances import TOLERANCES
from ftcli.forward.transfer import on_device
from ftcli.forward.verify import Optimization
from ftcli.model.structure import LINEAR, shape_of
from ftcli.model.weight_roles import outputs_of

CHUNK_LOGITS = 1 << 23  # how many attention logits are held at once
_PEAKS = "attention_logits"  # the largest of each head, layer after layer. Signed, and before any soft-cap
_REFUSAL = "optimizer.type: muon_clip cannot bound this model's attention logits: {}.\n  Write muon."
_NORM = r"(q|query)_(layer_?)?norm"
_QUERY = r"q_b_proj|q_proj|query|wq"
_KEY = r"k_proj|key|wk"


class _Heads(NamedTuple):
    """An attention layer's numbers of query and key heads, and their width."""

    queries: int
    keys: int
    width: int


@dataclass(frozen=True)
class _Scaler:
    """A layer whose outputs scale the heads' logits."""

    layer: Any
    shape: torch.Size  # of one token's outputs
    rows: Tensor | None  # each head's outputs, [heads, width]. None if all heads share all of them
    power: float = 1.0
    offset: float = 0.0  # Gemma's norms multiply by 1 + weight

    def factors(self, gamma: Tensor) -> Tensor:
        """Returns what each of the layer's outputs is multiplied by, to scale each head's logits by `gamma`."""
        if self.rows is None:
            return gamma.min().expand(self.shape)
        return torch.ones(self.shape.numel()).index_put_((self.rows,), gamma[:, None] ** self.power).view(self.shape)

    def scaled(self, gamma: Tensor, name: str, value: Tensor) -> Tensor:
        """Returns the value of the layer's weight or bias that scales each head's logits by `gamma`."""
        factors = on_device(self.factors(gamma).contiguous(), value.device)
        if name != "weight":
            return value * factors
        if isinstance(self.layer, nn.Linear):
            factors = factors[:, None]
        return value * factors + (factors - 1) * self.offset


class QkClip(Extension):
    """Measures each head's largest attention logit in a training step, and then scales the heads that exceeded tau."""

    def __init__(self, tau: float, note: Callable[[str], None] = lambda text: None) -> None:
        self._tau = tau
        self._note = note
        self._heads: dict[nn.Module, _Heads] = {}  # by attention layer, as first seen
        self._scalers: dict[nn.Module, list[_Scaler]] = {}
        self._peaks: dict[nn.Module, Tensor] | None = None  # in the current pass, [heads]

    def before_forward(self, context: ForwardContext) -> None:
        """Has a training pass measure its attention logits. Raises if the batch is not a prefix tree."""
        self._peaks = None
        is_dry_run = context.optimizations.is_verified and not torch.is_grad_enabled()
        if not context.step_tokens or is_dry_run:
            return
        if context.attention is None:
            raise InputError(_REFUSAL.format("logits are measured on the prefix tree, which does not suit this run"))
        self._peaks = {}
        context.attention.wrappers.append(self._measure)

    def _measure(self, attend: Attend, call: AttentionCall, plan: AttentionPlan) -> Tensor:
        if self._peaks is not None:
            _, queries, _, width = call.query.shape
            heads = self._heads.setdefault(call.layer, _Heads(queries, call.key.shape[1], width))
            # Under sequence parallelism this rank has only some heads. The maximum over ranks fills in the others.
            others = call.first_head, heads.queries - call.first_head - queries
            peaks = F.pad(largest_logits(call, plan), others, value=-torch.inf)
            self._peaks[call.layer] = torch.maximum(self._peaks.get(call.layer, peaks), peaks)
        return attend(call, plan)

    def after_forward(self, context: ForwardContext) -> None:
        peaks, self._peaks = self._peaks, None  # checkpointed layers run again, and need not be measured twice
        if peaks:
            context.measurements.maxima[_PEAKS] = torch.cat([peaks[layer] for layer in self._heads])

    def _by_layer(self, measured: Measurements) -> dict[nn.Module, Tensor]:
        sizes = [heads.queries for heads in self._heads.values()]
        return dict(zip(self._heads, measured.maxima[_PEAKS].cpu().split(sizes), strict=True))

    @torch.no_grad()
    def end_step(self, measured: Measurements, update: UpdateParameter) -> dict[str, float]:
        """Scales down the weights of each head whose largest logit exceeded tau, and returns what to log."""
        if _PEAKS not in measured.maxima:
            return {"clipped_heads": 0}
        for layer, peaks in self._by_layer(measured).items():
            if peaks.max() <= self._tau:
                continue
            gamma = torch.where(peaks > self._tau, self._tau / peaks, 1.0)
            for scaler in self._scalers[layer]:
                for name, parameter in scaler.layer.named_parameters(recurse=False):
                    update(parameter, partial(scaler.scaled, gamma, name))
        peaks = measured.maxima[_PEAKS]
        return {"max_attention_logit": float(peaks.max()), "clipped_heads": int((peaks > self._tau).sum())}

    def optimizations(self) -> Sequence[Optimization]:
        return [Optimization("qk_clip", "", self._find_scalers, on_fault="error", message=_REFUSAL)]

    def _find_scalers(self, probe: Probe) -> str:
        """Finds the layers that scale each head's logits, and returns a fault if some do not work."""
        scorer = probe.scorer
        batch = replace(probe.batch(), step_tokens=1)

        def measure() -> Measurements:
            with probe.using(scorer.optimizations.names - {"compile"}):  # a compiled layer may ignore new hooks
                measured: Measurements = scorer(lambda scorer: scorer.run_body(batch)).measurements
            return measured

        if not measure().maxima:
            return "it has no attention layers"
        names = {module: name for name, module in scorer.model.named_modules()}
        for layer, heads in self._heads.items():
            self._scalers[layer] = _scalers_of(scorer.model, names[layer], layer, heads)
        failed = self._unscaled_layers(measure, TOLERANCES[scorer.compute_dtype].ranks)
        if failed:
            return f"nothing that is known in {names[failed[0]]} scales each head's logits"
        if any(scaler.rows is None for scalers in self._scalers.values() for scaler in scalers):
            self._note("This model's heads share a query norm, so QK-Clip scales a layer's heads together")
        return ""

    def _unscaled_layers(self, measure: Callable[[], Measurements], tolerance: float) -> list[nn.Module]:
        """Scales the scalers' outputs, and returns the attention layers whose largest logits do not follow."""
        rng = torch.Generator().manual_seed(0)
        # Powers of four and their roots scale exactly, in any precision.
        gammas = {layer: 0.25 ** torch.randint(1, 4, [h.queries], generator=rng) for layer, h in self._heads.items()}
        first_outputs: dict[nn.Module, Any] = {}

        def scale(factors: Tensor, _: nn.Module, __: object, output: Tensor) -> Tensor:
            return output * factors.to(output)

        def replay(layer: nn.Module, _: object, output: Any) -> Any:
            return first_outputs.setdefault(layer, output)  # so that later layers see no change

        with ExitStack() as hooks:
            for layer in self._scalers:
                hooks.enter_context(layer.register_forward_hook(replay))
            before = self._by_layer(measure())
            for layer, scalers in self._scalers.items():
                for scaler in scalers:
                    factors = scaler.factors(gammas[layer])
                    hooks.enter_context(scaler.layer.register_forward_hook(partial(scale, factors)))
                    if scaler.rows is None:
                        gammas[layer] = gammas[layer].min()
            after = self._by_layer(measure())
        return [m for m in self._scalers if not torch.allclose(after[m], before[m] * gammas[m], tolerance, 1e-4)]


@torch.no_grad()
def largest_logits(call: AttentionCall, plan: AttentionPlan) -> Tensor:
    """Returns each head's largest logit over the pairs of tokens that see each other, [heads], in fp32."""
    blocks = plan.subtrees.plan(call.window, bool(call.cap), call.query)
    queries, keys = blocks.split(pad_queries(call), call.key)
    peaks = []
    for query, key, mask, kept in zip(queries, keys, blocks.masks, blocks.kept, strict=True):
        _, heads, tokens, width = query.shape
        size = max(1, CHUNK_LOGITS // (heads * key.shape[2]))
        for first in range(tokens - kept, tokens, size):  # only the last `kept` queries belong to the block
            rows = slice(first, min(first + size, tokens))
            seen = key[0, :, : rows.stop] if mask is None else key[0]
            grouped = (query[0, :, rows] * call.scale).reshape(len(seen), -1, width)  # by the key head that they share
            logits = (grouped @ seen.mT).view(heads, -1, seen.shape[1])
            logits += torch.full_like(logits[0], -torch.inf).triu_(first + 1) if mask is None else mask[rows]
            peaks.append(logits.amax((1, 2)))
    return torch.stack(peaks).amax(0).float()


def _scalers_of(model: Any, name: str, attention: nn.Module, heads: _Heads) -> list[_Scaler]:
    """Returns an attention layer's query norm, or else its query and key projections. It finds them by name."""
    children = {leaf: child for leaf, child in attention.named_children() if hasattr(child, "weight")}
    by_head = torch.arange(heads.queries * heads.width).view(heads.queries, -1)
    for leaf, norm in children.items():
        if re.fullmatch(_NORM, leaf):
            if norm.weight is None:
                return []
            shape = shape_of(norm.get_parameter("weight"))
            rows = by_head if shape.numel() == by_head.numel() else None
            return [_Scaler(norm, shape, rows, offset=_offset(norm, shape))]

    found: dict[str, _Scaler] = {}  # by role
    for leaf, layer in children.items():
        if not isinstance(layer, LINEAR):
            continue
        outputs = outputs_of(model, f"{name}.{leaf}", layer)
        size = shape_of(layer.weight)[outputs.axis]
        if outputs.pieces:  # it makes the queries, the keys and the values together
            rows_by_role = dict(zip((_QUERY, _KEY), outputs.indices(), strict=False))
        else:
            rows_by_role = {role: torch.arange(size) for role in (_QUERY, _KEY) if re.fullmatch(role, leaf)}
        for role, role_rows in rows_by_role.items():
            if len(role_rows) == by_head.numel():
                found[role] = _Scaler(layer, torch.Size([size]), role_rows.view_as(by_head))
    if _QUERY not in found:
        return []
    if _KEY in found and heads.keys == heads.queries:
        return [replace(found[role], power=0.5) for role in (_QUERY, _KEY)]
    return [found[_QUERY]]


def _offset(norm: nn.Module, shape: torch.Size) -> float:
    """Returns 1 if the norm still lets its input through when its weights are zero, and otherwise 0."""
    blank = copy.copy(norm)
    blank._parameters = {
        name: None if old is None else nn.Parameter(torch.zeros(shape)) for name, old in norm._parameters.items()
    }
    return float(bool(type(norm).forward(blank, torch.arange(float(shape.numel())).view(shape)).any()))
