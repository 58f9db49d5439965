"""The one table of tolerances, and the comparisons by which ftcli checks itself on the user's model and device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Tolerances(NamedTuple):
    """How far a result may be from its reference, in one precision."""

    scores: float  # the least for the probe's mean difference, as a share of its mean log-probability
    gradients: float  # the least for the relative error of the probe's gradients
    tensors: float  # for the relative error of a single kernel
    images: float  # for the mean difference in the scores after images, against the stock processor and model
    ranks: float  # for ranks that share tokens, against one rank, as a share of the mean score; and for QK-Clip's scale
    sampling: float  # for the mean difference in the scores between two ways of sampling
    against_fp32: float  # for the relative error of a gradient, against the model in fp32. `doctor` uses it


TOLERANCES = {
    torch.float32: Tolerances(5e-6, 1e-4, 1e-4, 1e-4, 1e-4, 1e-3, 1e-3),
    torch.float16: Tolerances(2e-4, 5e-2, 3.9e-3, 2e-2, 2e-2, 0.1, 2e-2),
    torch.bfloat16: Tolerances(1e-3, 0.2, 3e-2, 0.1, 2e-2, 0.5, 0.1),
}
_MAX_GRADIENT_TOLERANCE = 0.5  # however noisy the model is, since a gradient that is lost is off by 1


class Distance(NamedTuple):
    """How far some scores and gradients are from their reference; or, as a tolerance, how far they may be."""

    scores: float  # the mean absolute difference
    gradients: float = 0.0  # the relative error of the worst tensor

    def fault(self, tolerance: "Distance") -> str:
        """Says in words what exceeds the tolerance. Returns an empty string if nothing does. NaN exceeds it."""
        if not self.scores <= tolerance.scores:
            return f"its scores differ by {self.scores:.1e}"
        if not self.gradients <= tolerance.gradients:
            return f"its gradients differ by {self.gradients:.1e}"
        return ""

    def times(self, factor: float) -> "Distance":
        return Distance(factor * self.scores, factor * self.gradients)

    def at_least(self, other: "Distance") -> "Distance":
        """Returns the larger of each field, except that a tolerance for gradients never passes one half."""
        gradients = min(max(self.gradients, other.gradients), _MAX_GRADIENT_TOLERANCE)
        return Distance(max(self.scores, other.scores), gradients)


def mean_difference(found: Tensor, expected: Tensor) -> float:
    """Returns the mean absolute difference of two tensors."""
    return float((found - expected).abs().mean())


def relative_error(found: Any, expected: Any) -> float:
    """Returns the norm of the difference of two tensors or numbers, over the norm of `expected`."""
    found, expected = (torch.as_tensor(x).detach().cpu().double() for x in (found, expected))
    return float((found - expected).norm() / expected.norm())


def worst_error(found: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """Returns the largest relative error among the gradients.

    A gradient that is next to nothing, such as a key bias's, is all rounding. It is measured against the median norm.
    """
    if not expected:
        return 0.0
    norms = torch.stack([gradient.norm() for gradient in expected.values()])
    errors = torch.stack([(found.get(name, 0) - gradient).norm() for name, gradient in expected.items()])
    return float((errors / norms.clamp(min=0.02 * norms.median()).clamp(min=1e-30)).max())


def scores_fault(found: Tensor, expected: Tensor, tolerance: float) -> str:
    """Says in words that the mean difference of two sets of scores exceeds the tolerance, or else returns nothing."""
    return Distance(mean_difference(found, expected)).fault(Distance(tolerance))


def score_size(scores: Tensor) -> float:
    """Returns the mean size of the scores, and at least 1. Rounding errors grow with it."""
    return max(1.0, float(scores.abs().mean()))
