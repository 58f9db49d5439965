"""torch.compile for each layer's MLP and norms. Layers share a compilation, and the number of tokens stays symbolic."""

from collections.abc import Callable

import torch
from torch import Tensor

from ftcli.errors import InputError, RunError, first_line, is_out_of_memory
from ftcli.forward.scorer import Scorer
from ftcli.model.loading import expert_count
from ftcli.model.weight_roles import blocks

_OFF = "Set engine.compile to false."


@torch.no_grad()
def compile_regions(scorer: Scorer, probe: Callable[[], Tensor], tolerance: float) -> None:
    """`probe` gives some scores, whose mean must not move by more than `tolerance`. Experts are left as they are."""
    names = ("norm", "ln_") if expert_count(scorer.config) else ("norm", "ln_", "mlp", "feed_forward")
    children = (child for block in blocks(scorer.model) for child in block.named_children())
    if not (regions := [module for name, module in children if any(part in name for part in names)]):
        raise InputError(f"engine.compile: this model's layers have no MLP or norm that ftcli knows.\n  {_OFF}")
    before = probe()
    for module in regions:
        module.forward = torch.compile(module.forward, dynamic=True)
    try:
        difference = float((probe() - before).abs().mean())
    except Exception as error:  # a compiler may fail in any way
        if is_out_of_memory(error):
            raise
        raise RunError(f"engine.compile: compiling failed: {first_line(error)}\n  {_OFF}") from error
    if not difference <= tolerance:
        raise RunError(f"engine.compile: the compiled model's scores differ by {difference:.1e}.\n  {_OFF}")
