"""Before step 1, the fast path proves itself against the model's stock forward pass, on this model and device.

A few short sequences that share prefixes are scored one at a time by the stock model, then by each faster path. What
a short probe cannot see is refused outright: layer types here, attention arguments in the attention function.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn

from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import Batch, Packer
from ftcli.errors import InputError, RunError, first_line, listing
from ftcli.model import attention, flex, head
from ftcli.model.flex_check import flex_fault
from ftcli.model.lean import make_lean
from ftcli.model.scorer import Path, Scorer, Scores

PROBE_TEXT = (
    "The ferry left at nine, so Ada walked north past the old mill and counted 47 boats before it began to rain."
)
# Slices of the probe's tokens. They fork early and late, one ends inside another, and one has a root of its own.
_SHAPES = [[(0, 13)], [(0, 6), (14, 19)], [(0, 9)], [(0, 2), (17, 24)], [(11, 18)]]
# The least tolerance on the mean difference in log-probability, relative to the mean log-probability.
_FLOOR = {torch.float32: 5e-6, torch.float16: 2e-4, torch.bfloat16: 1e-3}


@dataclass
class Verdict:
    path: Path
    reasons: list[str] = field(default_factory=list)  # why it is not the fastest path
    tolerance: float = 0.0  # on the mean difference in scores

    def __str__(self) -> str:
        layout = {"tree": "prefix tree", "padded": "padded rows", "single": "one row at a time"}[self.path.layout]
        layout += " through FlexAttention" * self.path.flex
        why = f", because {'; '.join(self.reasons)}" if self.reasons else ""
        return f"{layout}, {'chunked' if self.path.chunked_head else 'stock'} head{why}"


@dataclass
class _Probe:
    scorer: Scorer
    score: Callable[[Batch], Scores]
    share: Callable[[Tensor], Tensor]
    examples: list[Example]

    def run(self, path: Path) -> Tensor:
        """Log-probabilities, sequence after sequence."""
        self.scorer.use(path)
        packer, rows = Packer(path.layout, budget=0), []
        for micro in packer.cut(self.examples) if path.layout == "single" else [self.examples]:
            batch = packer.batch(micro)
            rows.append(self.score(batch).log_probs.cpu()[np.argsort(batch.targets.sequence, kind="stable")])
        return self.share(torch.cat(rows))

    def distance(self, path: Path, stock: Tensor) -> tuple[float, str]:
        """The mean difference from the stock result, and that in words."""
        try:
            difference = float((self.run(path) - stock).abs().mean())
        except attention.UnsupportedError as error:
            return np.inf, str(error)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model that we do not know may fail in any way
            return np.inf, f"it fails ({first_line(error)[:80]})"
        return float(np.nan_to_num(difference, nan=np.inf)), f"its scores differ by {difference:.1e}"


@torch.no_grad()
def self_check(
    scorer: Scorer,
    score: Callable[[Batch], Scores],
    ids: list[int],
    share: Callable[[Any], Any] = lambda value: value,
    try_flex: bool = True,
) -> Verdict:
    """Sets the scorer to the fastest path that agrees with the stock model. `ids` are PROBE_TEXT's tokens.

    `share` gives every rank the first rank's scores, so that rounding cannot lead them to different verdicts.
    """
    scorer.eval()
    probe = _Probe(scorer, score, share, probe_examples(ids))
    stock = _stock_scores(probe)
    floor = _FLOOR[scorer.compute_dtype] * max(1.0, float(stock.abs().mean()))
    tolerance = max(floor, 3 * _rounding_noise(probe, stock))
    noise, why = probe.distance(Path("padded"), stock)
    verdict = Verdict(Path("padded"))
    if noise <= 3 * tolerance:
        tolerance = max(tolerance, 3 * noise)
    else:
        verdict = Verdict(Path("single"), [f"with padding {why}"])
    _require_causal(probe.examples, stock, 3 * tolerance)

    distance, why = probe.distance(Path(verdict.path.layout, chunked_head=True), stock)
    if scorer.scalar or (distance <= tolerance and _head_is_ordinary(probe)):
        verdict.path = Path(verdict.path.layout, chunked_head=True)
    else:
        verdict.reasons.append("this model computes its logits in a way of its own")

    tree = Path("tree", verdict.path.chunked_head)
    if unhandled := sorted(set(getattr(scorer.config, "layer_types", None) or ()) - attention.LAYER_TYPES):
        distance, why = np.inf, f"it has {listing(unhandled)} layers"
    else:
        distance, why = probe.distance(tree, stock)
    if distance <= tolerance:
        verdict.path = tree
    else:
        verdict.reasons.append(f"the prefix tree does not suit this model: {why}")
    if verdict.path == tree and try_flex and flex.suits(scorer.device):
        if not (why := share(flex_fault(scorer.kinds, scorer.device))):
            distance, why = probe.distance(replace(tree, flex=True), stock)
            verdict.path = replace(tree, flex=distance <= tolerance)
        verdict.reasons += [f"FlexAttention does not suit this model or GPU: {why}"] * (not verdict.path.flex)
    undo = make_lean(scorer.model)
    distance, why = probe.distance(verdict.path, stock)
    if not distance <= tolerance:
        undo()
        verdict.reasons.append(f"the lean layers do not suit this model: {why}")
    scorer.use(verdict.path)
    return replace(verdict, tolerance=tolerance)


def probe_examples(ids: list[int]) -> list[Example]:
    rows = [[ids[i % len(ids)] for span in shape for i in range(*span)] for shape in _SHAPES]
    return [Example("probe", (TokenSequence.of(row, [0.0] + [1.0] * (len(row) - 1)),)) for row in rows]


def _stock_scores(probe: _Probe) -> Tensor:
    """Also makes sure that every adapter is on the model's path; a fresh one adds zero, so scores cannot show that."""
    modules = probe.scorer.model.named_modules()
    idle: dict[Any, str] = {module: name for name, module in modules if isinstance(module, lora.LoraLayer)}

    def called(module: nn.Module, _: object) -> None:
        idle.pop(module, None)

    hooks = [module.register_forward_pre_hook(called) for module in idle]
    stock = probe.run(Path())
    for hook in hooks:
        hook.remove()
    if names := sorted({name.rpartition(".")[2] for name in idle.values() if "experts." not in name}):
        cause = f"adapter.target_modules: the model never calls {listing(names)}, so an adapter there would not train."
        raise InputError(f"{cause}\n  List the other layers in adapter.target_modules.")
    if not stock.isfinite().all():
        raise RunError("The base model's own output is not finite.\n  Check its weights, or use bf16 or fp32.")
    return stock


def _rounding_noise(probe: _Probe, stock: Tensor) -> float:
    """How far the stock scores move when the embeddings are off in their last bit.

    Padding alone is no measure of that: where the kernels are the same for both shapes, it changes nothing at all.
    """
    step = torch.finfo(probe.scorer.compute_dtype).eps

    def nudge(_: nn.Module, __: object, output: Tensor) -> Tensor:
        signs = 1 - 2 * (torch.arange(output.shape[-1], device=output.device) % 2)
        return (output.float() * (1 + step * signs)).to(output.dtype)

    with probe.scorer.model.get_input_embeddings().register_forward_hook(nudge):
        return float((probe.run(Path()) - stock).abs().mean())


def _require_causal(examples: list[Example], stock: Tensor, tolerance: float) -> None:
    """The first two sequences share six tokens, so a model that cannot see ahead scores those alike."""
    second = len(examples[0].sequences[0]) - 1
    if (stock[:5] - stock[second : second + 5]).abs().mean() > tolerance:
        raise InputError("base_model: it sees the tokens that it is to predict.\n  Give a causal language model.")


def _head_is_ordinary(probe: _Probe) -> bool:
    """The probe's logits may be too small to show a soft-cap, so the model is made to finish some large ones."""
    model = probe.scorer.model
    if not head.is_supported(model.get_output_embeddings()):
        return False
    seen: list[Tensor] = []

    def plant(_: nn.Module, __: object, output: Tensor) -> Tensor:
        seen.append(torch.linspace(-100, 100, output.shape[-1]).to(output).expand_as(output))
        return seen[0].clone()

    hooks = [
        model.get_output_embeddings().register_forward_hook(plant),
        model.register_forward_hook(lambda _, __, output: seen.append(output.logits)),
    ]
    probe.scorer.use(Path())
    probe.score(Packer("single", budget=0).batch(probe.examples[:1]))
    for hook in hooks:
        hook.remove()
    if len(seen) != 2 or seen[0].shape != seen[1].shape:
        return False
    slack = 1e-4 if probe.scorer.compute_dtype == torch.float32 else 3e-2
    return torch.allclose(head.transform(seen[0].float(), probe.scorer.config), seen[1].float(), slack, slack)
