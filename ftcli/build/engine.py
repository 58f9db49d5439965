"""Builds the engine: DDP, FSDP2 or DeepSpeed, around the model and its optimizer."""

from functools import partial
from typing import assert_never

from ftcli.engines.base import Engine, Setup
from ftcli.engines.ddp import DdpEngine
from ftcli.engines.deepspeed import DeepSpeedEngine
from ftcli.engines.ranks import Ranks
from ftcli.forward.scorer import Scorer
from ftcli.model.structure import has_module_per_expert
from ftcli.optim.optimizers import build_optimizer
from ftcli.recipe.compatibility import MODULE_PER_EXPERT, require_compatible
from ftcli.recipe.schema import Ddp, DeepSpeed, Fsdp, Recipe


def build_engine(recipe: Recipe, scorer: Scorer, ranks: Ranks) -> Engine:
    """Puts the weights where the recipe's engine keeps them, and makes the optimizer."""
    if has_module_per_expert(scorer):
        require_compatible(recipe, MODULE_PER_EXPERT)
    optimizer = partial(build_optimizer, recipe.optimizer, lora_plus=recipe.adapter.lora_plus if recipe.adapter else 1)
    setup = Setup(scorer, ranks, optimizer, recipe.optimizer.max_grad_norm)
    match recipe.engine:
        case Ddp():
            return DdpEngine(setup)
        case Fsdp():
            from ftcli.engines.fsdp import FsdpEngine  # not every build of torch has it

            return FsdpEngine(setup, recipe.engine)
        case DeepSpeed():
            return DeepSpeedEngine(setup, recipe.engine, has_adapter=recipe.adapter is not None)
        case _:
            assert_never(recipe.engine)
