"""Gives the learning rate of a recipe that names none.

For sft it is a rule of the model and the run. With LoRA, at width w, rank r and a run of n steps:

    rate = 4e-4 (2048 / w)^0.5 (r / 16)^0.2 (32 / alpha)^0.5 (800 / n)^0.2

docs/results/measurements.md has the evidence. The factor of alpha is reasoned, not measured.
Beyond the measured widths, ranks and lengths, a factor stops changing.
The other trainers have a constant each.
"""

from typing import Any

from peft import LoraConfig

from ftcli.recipe.models import ContinuedLora, Lora
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Sft

_WIDTHS = 512, 8192
_RANKS = 1, 128
_STEPS = 100, 800


def _rank_and_alpha(adapter: Lora | ContinuedLora) -> tuple[int, float]:
    """Returns the adapter's rank, and the alpha for which its updates are scaled by alpha / rank."""
    if isinstance(adapter, Lora):
        rank, alpha, is_rank_stabilised = adapter.r, adapter.alpha, adapter.rslora
    else:
        config: Any = LoraConfig.from_pretrained(str(adapter.path))
        rank, alpha, is_rank_stabilised = config.r, config.lora_alpha, config.use_rslora
    return rank, alpha * rank**0.5 if is_rank_stabilised else alpha


def default_rate(recipe: Recipe, width: int, steps: int) -> float:
    """Returns the peak rate for this recipe's trainer and optimizer, to two digits."""
    with_adapter, without_adapter = recipe.trainer.learning_rates
    rate = with_adapter if recipe.adapter else without_adapter
    if isinstance(recipe.trainer, Sft):
        rate *= (2048 / _within(width, *_WIDTHS)) ** 0.5
        rate *= (800 / _within(steps, *_STEPS)) ** 0.2
        if recipe.adapter:
            rank, alpha = _rank_and_alpha(recipe.adapter)
            rate *= (_within(rank, *_RANKS) / 16) ** 0.2
            rate *= (32 / alpha / recipe.adapter.lora_plus) ** 0.5  # LoRA+ speeds B up as a larger alpha does
    return float(f"{recipe.optimizer.times_adamw_rate * rate:.2g}")


def _within(value: int, low: int, high: int) -> int:
    return min(high, max(low, value))
