"""Chooses a model's extensions, its table of optimizations and its Packer. None of that needs weights.

So the memory plan and the dry run ask here too, and agree with the run. A new extension joins in `choose_extensions`.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch

from ftcli.build.tokenizer import image_processor_for
from ftcli.data.encode.tokens import Tokens
from ftcli.data.packing import Packer
from ftcli.engines.ranks import Ranks
from ftcli.extensions.hybrid import Hybrid
from ftcli.extensions.moe import MixtureOfExperts
from ftcli.extensions.qk_clip import QkClip
from ftcli.extensions.routing_replay import RoutingReplay
from ftcli.extensions.sequence_parallel import SequenceParallel
from ftcli.extensions.vision.extension import Vision
from ftcli.forward.extension import Extension
from ftcli.forward.optimizations import FORWARD_OPTIMIZATIONS
from ftcli.forward.scorer import Scorer
from ftcli.forward.verify import Optimization, RunFacts, expected
from ftcli.generation.optimizations import GENERATION_OPTIMIZATIONS
from ftcli.model.base import ModelInfo
from ftcli.model.positions import rope_group
from ftcli.model.structure import expert_count, setting
from ftcli.observer import Observer
from ftcli.recipe.optimizers import MuonClip
from ftcli.recipe.schema import Recipe


def choose_extensions(
    recipe: Recipe,
    info: ModelInfo,
    has_token_mixers: bool,
    ranks: Ranks,
    observer: Observer,
    trains: bool,
    is_sharded: bool,
) -> list[Extension]:
    """Returns the extensions that a model needs in this run, in the order in which their hooks are called."""
    extensions: list[Extension] = []
    processor = image_processor_for(recipe.preprocessing, info) if info.sees_images else None
    if processor:
        extensions.append(Vision(processor, ranks.max if is_sharded else None))
    extensions += architecture_extensions(
        info.config, has_token_mixers, recipe.trainer.router_balancing if trains else 0
    )
    if trains and recipe.trainer.replays_routing:
        extensions.append(RoutingReplay())
    if trains and isinstance(recipe.optimizer, MuonClip):
        extensions.append(QkClip(recipe.optimizer.tau, observer.note))
    if recipe.engine.sequence_parallel > 1:
        extensions.append(SequenceParallel(recipe.engine.sequence_parallel, ranks))
    return extensions


def architecture_extensions(config: Any, has_token_mixers: bool, router_balancing: float = 0) -> list[Extension]:
    """Returns the extensions that follow from a language model's layers, whatever the recipe is."""
    extensions: list[Extension] = []
    if has_token_mixers:
        extensions.append(Hybrid())
    if expert_count(config) or router_balancing:  # without experts, the extension refuses the key
        extensions.append(MixtureOfExperts(router_balancing))
    return extensions


def optimization_table(extensions: Sequence[Extension]) -> list[Optimization]:
    """Returns every optimization of a model with these extensions, in the order in which they are verified."""
    of_extensions = [optimization for extension in extensions for optimization in extension.optimizations()]
    return [*FORWARD_OPTIMIZATIONS, *of_extensions, *GENERATION_OPTIMIZATIONS]


def expected_optimizations(recipe: Recipe, info: ModelInfo, has_token_mixers: bool) -> frozenset[str]:
    """Returns the optimizations that decide a model's micro-batches, supposing that each passes its check."""
    alone = Ranks(torch.device("cpu"))
    extensions = choose_extensions(recipe, info, has_token_mixers, alone, Observer(), trains=True, is_sharded=False)
    return expected(RunFacts(info.text_config, extensions, engine=recipe.engine.type), FORWARD_OPTIMIZATIONS)


def probe_images(scorer: Scorer, tokens: Tokens) -> list[list[int]]:
    """Returns the tokens of the self-check's images, if the model is given any. Raises if it cannot be given them."""
    for extension in scorer.extensions:
        if isinstance(extension, Vision):
            return extension.calibrate(scorer, tokens)
    return []


def build_packer(optimizations: Collection[str], configs: Sequence[Any], predicts_tokens: bool, budget: int) -> Packer:
    """Returns the Packer for the models that read the same micro-batches: the policy, and then any teacher.

    `configs` are those models', and `optimizations` are those that all of them have.
    """

    def group(length: int) -> Hashable:
        return tuple(rope_group(config, length) for config in configs)

    # In a layer of width w, a token takes about 24 w^2 operations, and attention 4 w for each pair of tokens.
    pair_cost = 1 / (6 * setting(configs[0], "hidden_size", "d_model", default=4096))
    return Packer.using(optimizations, budget, group=group, shift=int(predicts_tokens), pair_cost=pair_cost)
