"""The whole model on one device."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ftcli.data.packing import Batch
from ftcli.model.scorer import Scorer, Scores


class Ddp:
    def __init__(self, scorer: Scorer, optimizer: Callable[[nn.Module], torch.optim.Optimizer]) -> None:
        self.scorer = scorer.to(scorer.device)
        self.optimizer = optimizer(scorer)

    def score(self, batch: Batch) -> Scores:
        scores: Scores = self.scorer(batch)
        return scores

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def gradient_norm(self) -> float:
        return float(nn.utils.get_total_norm(self._gradients()))

    def update(self, learning_rate: float, factor: float) -> None:
        if factor != 1:
            torch._foreach_mul_(self._gradients(), factor)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.discard()

    def discard(self) -> None:
        self.optimizer.zero_grad()

    def weights(self, trained_only: bool) -> dict[str, Tensor]:
        state = self.scorer.model.state_dict(keep_vars=True)
        return {name: tensor.detach() for name, tensor in state.items() if tensor.requires_grad or not trained_only}

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.scorer.parameters() if parameter.grad is not None]
