"""Rounds weights to half precision without losing a small update.

An update is often far smaller than the gap between two bf16 numbers, so rounding to the nearest would put most weights
back where they began. Stochastic rounding takes either neighbour, the nearer one more often, and keeps the mean.
"""

import torch
from torch import Tensor

from ftcli.model.scratch import in_chunks


def round_stochastically(weights: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Rounds each value to one of its two neighbours in `dtype`, at random, so that the mean is kept.

    A value that `dtype` holds exactly stays as it is.
    """
    rng = torch.Generator(weights.device).manual_seed(seed)
    result = weights.to(dtype, copy=True, memory_format=torch.contiguous_format)
    for exact, nearest in zip(in_chunks(weights), in_chunks(result), strict=True):
        error = exact - nearest
        direction = torch.where(error > 0, torch.inf, -torch.inf).to(dtype)
        other = torch.nextafter(nearest, direction)  # the neighbour on the exact value's other side
        chance = error / (other.float() - nearest)
        draws = torch.rand(exact.shape, generator=rng, device=exact.device)
        nearest.copy_(torch.where(draws < chance, other, nearest))
    return result
