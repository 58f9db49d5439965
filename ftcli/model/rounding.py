"""Saving trained weights in a narrower type without losing the training.

An update is often far smaller than the gap between two bf16 numbers, so rounding to the nearest would put most weights
back where they began. Stochastic rounding takes either neighbour, the nearer one more often, and keeps the mean.
"""

import torch
from torch import Tensor

_AT_ONCE = 1 << 22  # elements


def round_stochastically(weights: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """A value that `dtype` holds exactly stays as it is."""
    rng = torch.Generator().manual_seed(seed)
    result = weights.to(dtype, copy=True, memory_format=torch.contiguous_format)
    for exact, nearest in zip(weights.reshape(-1).split(_AT_ONCE), result.view(-1).split(_AT_ONCE), strict=True):
        error = exact - nearest
        other = torch.nextafter(nearest, torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
        chance = error / (other.float() - nearest)
        nearest.copy_(torch.where(torch.rand(exact.shape, generator=rng) < chance, other, nearest))
    return result
