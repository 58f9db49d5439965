"""Builds the Packer that cuts a run's steps into passes. Training, the dry run and the memory plan all use it."""

from collections.abc import Hashable, Sequence
from typing import Any

from ftcli.data.packing import Packer
from ftcli.model.positions import rope_group
from ftcli.model.structure import setting
from ftcli.recipe.schema import Recipe


def build_packer(recipe: Recipe, configs: Sequence[Any], is_scalar: bool, has_mixers: bool, budget: int) -> Packer:
    """Returns the Packer for the prefix tree. The self-check may take a shortcut away from it.

    `configs` are those of the models that read the micro-batches: the policy's, and then any teacher's.
    """

    def group(length: int) -> Hashable:
        return tuple(rope_group(config, length) for config in configs)

    obstacles = (
        recipe.engine.type != "ddp",
        recipe.engine.sequence_parallel > 1,
        recipe.trainer.router_balancing,  # which needs every token's router probabilities in one pass
        has_mixers,  # whose state is not among what is kept
        any(rope_group(config, 1) for config in configs),  # a RoPE that changes with the length of a pass
    )
    # In a layer, a token takes about 24 w^2 operations, and attention 4 w for each pair of tokens.
    pair_cost = 1 / (6 * setting(configs[0], "hidden_size", "d_model", default=4096))
    return Packer("tree", budget, group, 0 if is_scalar else 1, not any(obstacles), pair_cost)
