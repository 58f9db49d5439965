"""A mixture of experts: LoRA on its experts, their load, and the router balancing loss of the Switch Transformer.

    loss = mean over layers of  experts * sum over experts of f * P

f is the share of the step's tokens that went to an expert, and P is its mean router probability over those tokens.
Evenly spread, the loss is the number of experts that a token is given to. f is counted in a separate forward pass over
the whole step. What is left is a sum over tokens, so micro-batches and ranks cannot change it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ftcli.forward.context import ExtraLoss, ForwardContext, Measurements
from ftcli.forward.extension import Extension, UpdateParameter
from ftcli.forward.probe import Probe
from ftcli.forward.verify import Optimization
from ftcli.model.expert_lora import expert_adapters, use_low_rank_products
from ftcli.model.structure import expert_count, experts_per_token, has_stacked_experts, unwrapped

_COUNTS = "expert_counts"  # the tokens that each expert was given, [layers, experts]
_CHOICES = "expert_choices"  # each layer's, [tokens, chosen]


class MixtureOfExperts(Extension):
    """Counts the tokens that each expert is given in a training step, and adds any balancing loss."""

    blocks = {"last_layer": "the routers count every token"}  # noqa: RUF012

    def __init__(self, balancing: float) -> None:
        """Takes the coefficient of the balancing loss, which is 0 for no such loss."""
        self._balancing = balancing
        self._records_probabilities = False  # transformers records Gemma 4's under the name of logits
        self._outputs: dict[str, Sequence[Tensor]] | None = None  # of the current pass, if it is trained on
        self._loss_weights: Tensor | None = None  # [layers, experts]: what each summed probability is multiplied by

    def attach(self, model: Any, device: torch.device) -> None:
        """Gives LoRA on experts its fast forward pass, and hooks the experts to see what the routers choose."""
        self._device = device
        self._experts = expert_count(model.config)
        self._per_token = experts_per_token(model.config)
        use_low_rank_products(model)
        adapters = {unwrapped(adapter): adapter for adapter in expert_adapters(model)}
        outermost = {adapters.get(unwrapped(part), part) for part in model.modules() if has_stacked_experts(part)}
        for layer in outermost:
            layer.register_forward_pre_hook(self._note_choices)
        # Where the experts are of another kind, their choices are worked out from the routers' logits.
        self._needs_logits = bool(self._balancing) or not outermost
        self.is_replayable = not self._needs_logits

    def optimizations(self) -> Sequence[Optimization]:
        """Returns the check that the balancing loss can see every router, if there is such a loss."""
        if not self._balancing:
            return ()
        message = "trainer.router_balancing: this model has no routers that output a logit for each expert."
        message += "\n  Remove the key."
        return [Optimization("router_balancing", "", self._check_routers, on_fault="error", message=message)]

    def _check_routers(self, probe: Probe) -> str:
        context = probe.scorer(lambda scorer: scorer.run_body(replace(probe.batch(), step_tokens=1)))
        logits = _router_logits(context)
        has_every_logit = {layer.shape for layer in logits} == {(len(context.token_counts()), self._experts)}
        if not has_every_logit or len(logits) != len(context.measurements.sums[_COUNTS]):
            return "it has none"
        recorded = torch.cat(logits).float()
        self._records_probabilities = probe.share(
            bool(recorded.min() >= 0 and (recorded.sum(1) - 1).abs().max() < 0.05)
        )
        return ""

    def begin_step(self, tokens: int, dry_run: Callable[[], Measurements]) -> None:
        """Counts each expert's tokens over the whole step, which the balancing loss needs beforehand."""
        self._loss_weights = None
        if self._balancing and tokens:
            counts = dry_run().sums[_COUNTS]
            layers, experts = counts.shape
            self._loss_weights = (counts / tokens * (experts / layers / tokens)).to(self._device)

    def before_forward(self, context: ForwardContext) -> None:
        self._outputs = context.outputs if context.step_tokens else None
        if context.step_tokens and self._needs_logits:
            context.record("router_logits")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_choices(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self._outputs is not None and len(inputs) > 1:
            self._outputs[_CHOICES] = [*self._outputs.get(_CHOICES, ()), inputs[1]]

    def after_forward(self, context: ForwardContext) -> None:
        """Counts each expert's tokens in a training pass, and adds that pass's part of the balancing loss."""
        self._outputs = None  # checkpointed layers run again, and must not count twice
        if not context.step_tokens:
            return
        token_counts = context.token_counts()
        logits = _router_logits(context)
        choices = [chosen for chosen in context.outputs.get(_CHOICES, ()) if len(chosen) == len(token_counts)]
        choices = choices or [layer.topk(self._per_token).indices for layer in logits]
        if choices:
            context.measurements.sums[_COUNTS] = self._count(torch.stack(choices), token_counts)
        if self._loss_weights is not None:
            recorded = torch.stack(logits).float()  # [layers, tokens, experts]
            probabilities = recorded if self._records_probabilities else recorded.softmax(-1)
            summed = (probabilities * token_counts[:, None]).sum(1)
            context.extra_losses["router_loss"] = ExtraLoss((self._loss_weights * summed).sum(), self._balancing)

    def _count(self, choices: Tensor, token_counts: Tensor) -> Tensor:
        """Returns each expert's tokens, [layers, experts], from `choices` of [layers, tokens, chosen]."""
        # Some routers can choose a number beyond the experts, to pass the token through. Those share a last column.
        chosen = choices.long().clamp(max=self._experts)
        times = token_counts[:, None].expand_as(chosen).flatten(1)
        return times.new_zeros(len(chosen), self._experts + 1).scatter_add_(1, chosen.flatten(1), times)[:, :-1]

    def end_step(self, measured: Measurements, update: UpdateParameter) -> dict[str, float]:
        """Returns the busiest expert's load over the mean load, and the share of experts that got no token."""
        counts = measured.sums.get(_COUNTS)
        if counts is None:
            return {}
        busiest = counts.amax(1) / counts.double().mean(1).clamp(min=1e-9)
        return {"max_expert_load": float(busiest.max()), "idle_experts": float((counts == 0).double().mean())}


def _router_logits(context: ForwardContext) -> list[Tensor]:
    """Returns each router's logits, [tokens, experts], if they were recorded."""
    return [logits.reshape(-1, logits.shape[-1]) for logits in context.outputs.get("router_logits", ())]
