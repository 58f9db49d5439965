"""The router balancing loss of a mixture of experts (Switch Transformer), and the experts' load.

    loss = mean over layers of  experts * sum over experts of f * P

f is the share of the step's tokens that went to an expert, and P is its mean router probability over those tokens.
Evenly spread, the loss is the number of experts that a token is given to. f is counted in a forward pass of its own
over the whole step. What is left is a sum over tokens, so micro-batches and ranks cannot change it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.errors import InputError
from ftcli.forward.routing import Routes
from ftcli.forward.scorer import HiddenStatesOf
from ftcli.training.runner import ModelRunner


@dataclass(frozen=True)
class Balancing:
    """One step's balancing loss."""

    coefficient: float
    weights: Tensor  # [layers, experts]: what each summed probability is multiplied by

    def loss(self, routes: Routes) -> Tensor:
        """A micro-batch's part of it, without the coefficient."""
        return (self.weights * routes.probabilities()).sum()


@torch.no_grad()
def require_routers(runner: ModelRunner, probe: Batch) -> None:
    """Refuses a model whose routers the loss could not see."""
    with runner.scorer.routing.watching(probe, with_logits=True) as routes:
        runner.score(HiddenStatesOf(probe))
    if not routes.has_every_logit:
        cause = "trainer.router_balancing: this model has no routers that show a logit for each expert."
        raise InputError(f"{cause}\n  Remove the key.")


def plan_balancing(runner: ModelRunner, groups: Sequence[Sequence[Example]], coefficient: float) -> Balancing:
    """Routes all of a step's examples, on all ranks."""
    own = runner.within_memory(partial(_count, runner, groups), groups)
    counts = torch.stack([one for by_rank in runner.ranks.gather(own) for one in by_rank]).sum(0)
    tokens = sum(len(sequence) for group in groups for example in group for sequence in example.sequences)
    layers, experts = counts.shape
    return Balancing(coefficient, (counts / tokens * (experts / layers / tokens)).to(runner.scorer.device))


@torch.no_grad()
def _count(runner: ModelRunner, groups: Sequence[Sequence[Example]]) -> list[Tensor]:
    runner.scorer.eval()
    counts = []
    for batch, real, *_ in (micro for group in groups for micro in runner.micro_batches(group)):
        with runner.scorer.routing.watching(batch, with_logits=True) as routes:
            runner.score(HiddenStatesOf(batch))
        if real and (counted := routes.counts()) is not None:
            counts.append(counted)
    return [one.cpu() for one in counts]


def load_metrics(counts: Tensor) -> dict[str, float]:
    """From the tokens that each expert was given in a step, [layers, experts]."""
    busiest = counts.amax(1) / counts.double().mean(1).clamp(min=1e-9)
    return {"max_expert_load": float(busiest.max()), "idle_experts": float((counts == 0).double().mean())}
