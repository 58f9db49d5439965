"""Scorers and Packers with chosen optimizations, which no self-check has seen."""

from functools import partial

import torch

from ftcli.build.forward import architecture_extensions
from ftcli.data.packing import Packer
from ftcli.forward.scorer import Scorer
from ftcli.model.positions import rope_group
from ftcli.model.structure import token_mixers

LAYOUTS = {
    "tree": {"padding", "prefix_tree", "cascade"},
    "shared": {"padding", "token_dedup"},
    "padded": {"padding"},
    "single": set(),
}


def scorer_of(model, layout="tree", more=("chunked_head",), dtype=torch.float32, extensions=(), **options):
    extensions = [*architecture_extensions(model.config, bool(token_mixers(model))), *extensions]
    scorer = Scorer(model, torch.device("cpu"), dtype, extensions, **options)
    scorer.optimizations.use({*LAYOUTS[layout], *more})
    return scorer


def switch_on(scorer, *names):
    scorer.optimizations.use({*scorer.optimizations.names, *names}, scorer.optimizations.is_verified)


def packer_of(scorer, budget):
    group = partial(rope_group, scorer.config)
    return Packer.using(scorer.optimizations.names, budget, group=group, shift=int(scorer.predicts_tokens))
