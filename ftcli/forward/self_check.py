"""Before step 1, the fast path proves itself against the model's stock forward pass, on this model and device.

A few short sequences that share prefixes go one at a time through the stock model, then through each faster path.
Scores and gradients must agree. What a short probe cannot see is refused outright: layer types here, attention
arguments in the attention function.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from ftcli.data.example import Example
from ftcli.data.packing import Packer
from ftcli.errors import InputError, RunError, listing
from ftcli.forward import cuda_graphs
from ftcli.forward.attention import dispatch as attention
from ftcli.forward.attention import flex
from ftcli.forward.attention_check import attention_fault
from ftcli.forward.compiled import compile_layers
from ftcli.forward.compiler import keep_kernels_between_runs
from ftcli.forward.fused.layers import fuse_layers
from ftcli.forward.head import logits as head
from ftcli.forward.probe import Distance, Probe, Reading, probe_examples, prompted_examples
from ftcli.forward.scorer import Path, Score, Scorer
from ftcli.model.positions import rope_group
from ftcli.model.structure import image_modules, text_modules

# The least tolerances. That on the scores is multiplied by the mean log-probability.
_FLOOR = {
    torch.float32: Distance(5e-6, 1e-4),
    torch.float16: Distance(2e-4, 5e-2),
    torch.bfloat16: Distance(1e-3, 0.2),
}
_LAYOUT_NAMES = {
    "tree": "prefix tree",
    "shared": "padded rows with shared prefixes",
    "padded": "padded rows",
    "single": "one row at a time",
}


@dataclass
class Verdict:
    """The fastest path that agreed with the stock model."""

    path: Path
    reasons: list[str] = field(default_factory=list)  # why it is not the fastest path
    notes: list[str] = field(default_factory=list)  # the same, for sampling

    def __str__(self) -> str:
        layout = _LAYOUT_NAMES[self.path.layout]
        layout += " through FlexAttention" * self.path.flex
        why = f", because {'; '.join(self.reasons)}" if self.reasons else ""
        return (
            f"{layout}, {'chunked' if self.path.chunked_head else 'stock'} head{', compiled' * self.path.compiled}{why}"
        )


@torch.no_grad()
def self_check(
    scorer: Scorer,
    score: Score,
    ids: list[int],
    share: Callable[[Any], Any] = lambda value: value,
    try_flex: bool = True,
    try_compiling: bool = False,
    samples: bool = True,
    is_sharded: bool = False,
    images: Sequence[list[int]] = (),
) -> Verdict:
    """Sets the scorer to the fastest path that agrees with the stock model. `ids` are PROBE_TEXT's tokens.

    `share` gives every rank the first rank's results, so that rounding cannot lead them to different verdicts. With
    `images`, which `check_images` gives, the probe has those in it.
    """
    scorer.eval()
    probe = Probe(scorer, score, share, probe_examples(ids, images))
    stock = _stock_reading(probe)
    floor = _FLOOR[scorer.compute_dtype]
    floor = floor._replace(scores=floor.scores * max(1.0, float(stock.scores.abs().mean())))
    tolerance = floor.at_least(_rounding_noise(probe, stock).times(3))

    padding = probe.distance(Path("padded"), stock)
    if why := padding.beyond(tolerance.times(3)):
        verdict = Verdict(Path("single"), [f"with padding {why}"])
    else:
        verdict = Verdict(Path("padded"))
        tolerance = tolerance.at_least(padding.times(3))
    _require_causal(probe.examples, stock.scores, 3 * tolerance.scores)
    check = _Check(probe, stock, tolerance, verdict)

    chunked = replace(verdict.path, chunked_head=True)
    if scorer.scalar or (not check.fault(chunked) and _head_is_ordinary(probe)):
        verdict.path = chunked
    else:
        verdict.reasons.append("this model computes its logits in a way of its own")
    check.choose_layout()
    if verdict.path.layout == "tree" and scorer.kinds:
        check.choose_attention(try_flex and flex.suits(scorer.device))
    check.fuse()
    if verdict.path.layout == "tree":
        check.skip_unscored(prompted_examples(ids, images), may_carry=not is_sharded)
    if try_compiling:
        check.compile()
    if samples and verdict.path.layout == "tree" and verdict.path.chunked_head and not scorer.scalar:
        check.choose_decoding(may_replay=not is_sharded)
    scorer.use(replace(verdict.path, is_proven=True))
    return verdict


@dataclass
class _Check:
    """Tries one shortcut after another on top of those that have passed, and adds it to the verdict if it passes."""

    probe: Probe
    stock: Reading
    tolerance: Distance
    verdict: Verdict

    @property
    def scorer(self) -> Scorer:
        return self.probe.scorer

    def fault(self, path: Path) -> str:
        return self.probe.distance(path, self.stock).beyond(self.tolerance)

    def choose_layout(self) -> None:
        """The tree; or the tree with each token mixer on whole paths; or rows whose linear layers share prefixes."""
        verdict = self.verdict
        trees = [replace(verdict.path, layout="tree", cascade=False)]
        if self.scorer.mixers.modules:
            trees.append(replace(trees[0], trunks=False))
        unhandled = sorted(set(getattr(self.scorer.config, "layer_types", None) or ()) - attention.LAYER_TYPES)
        for tree in trees:
            if not (why := f"it has {listing(unhandled)} layers" if unhandled else self.fault(tree)):
                verdict.path = replace(tree, cascade=True)
                return
        verdict.reasons.append(f"the prefix tree does not suit this model: {why}")
        if verdict.path.layout == "padded" and not self.fault(shared := replace(verdict.path, layout="shared")):
            verdict.path = shared

    def choose_attention(self, try_flex: bool) -> None:
        verdict = self.verdict

        def fault(path: Path) -> str:
            return self.probe.share(attention_fault(self.scorer.kinds, self.scorer.device, path.flex)) or self.fault(
                path
            )

        if why := fault(verdict.path):
            verdict.path = replace(verdict.path, cascade=False)
            verdict.reasons.append(f"attention without masks does not suit this model or device: {why}")
        if try_flex and (why := fault(replace(verdict.path, flex=True))):
            verdict.reasons.append(f"FlexAttention does not suit this model or GPU: {why}")
        elif try_flex:
            verdict.path = replace(verdict.path, flex=True)

    def fuse(self) -> None:
        self.scorer.use(self.verdict.path)
        batch = Packer(self.verdict.path.layout, budget=0).batch(self.probe.examples[:1])
        tower = {part for module in image_modules(self.scorer.model).values() for part in module.modules()}
        # The probe does not run the tower, so it could not show a fault there.
        undo = fuse_layers(self.scorer.model, lambda: self.probe.score(batch), spared=tower)
        if why := self.fault(self.verdict.path):
            undo()
            self.verdict.reasons.append(f"the fused layers do not suit this model: {why}")

    def skip_unscored(self, examples: list[Example], may_carry: bool) -> None:
        """The last layer's work on a prompt, and a prompt's pass in each micro-batch. Either is left in silence."""
        scorer = self.scorer
        path = self.verdict.path
        probe = replace(self.probe, examples=examples)
        whole = probe.read(path)
        scorer.last_layer.is_allowed = True
        if probe.distance(path, whole, summed=not scorer.scalar).beyond(self.tolerance):
            scorer.last_layer.is_allowed = False
        # A token mixer's state is not among what is kept, and some RoPEs change with the length of a pass.
        if may_carry and not scorer.mixers.modules and not rope_group(scorer.config, 1):
            fault = probe.distance(path, whole, prefix_apart=True).beyond(self.tolerance)
            self.verdict.path = replace(path, carries_prefixes=not fault)

    def compile(self) -> None:
        keep_kernels_between_runs()
        compile_layers(self.scorer.model, self.scorer.compiler, self.scorer.last_layer)
        compiled = replace(self.verdict.path, compiled=True)
        if why := self.fault(compiled):
            self.verdict.reasons.append(f"compiling does not suit this model or machine: {why}")
        else:
            self.verdict.path = compiled

    def choose_decoding(self, may_replay: bool) -> None:
        """Our cache; on a GPU, then its steps as CUDA graphs, and compiled if the layers are."""
        verdict = self.verdict

        def fault(path: Path) -> str:
            return self.probe.decoding_distance(path, self.stock).beyond(self.tolerance.times(3))

        if why := fault(verdict.path):
            verdict.path = replace(verdict.path, decodes=False)
            verdict.notes.append(f"Samples come from transformers' generate, because with our cache {why}")
            return
        if not may_replay or self.scorer.mixers.modules or not cuda_graphs.suit(self.scorer.device):
            return
        if why := fault(replayed := replace(verdict.path, replays_steps=True)):
            verdict.notes.append(f"Sampling is slower without CUDA graphs, with which {why}")
            return
        verdict.path = replayed
        if replayed.compiled and (why := fault(replace(replayed, compiles_steps=True))):
            verdict.notes.append(f"Sampling is not compiled, because then {why}")
        elif replayed.compiled:
            verdict.path = replace(replayed, compiles_steps=True)


def _stock_reading(probe: Probe) -> Reading:
    """Also makes sure that every adapter is on the model's path."""
    modules = text_modules(probe.scorer.model).items()
    idle: dict[Any, str] = {
        module: name
        for name, module in modules
        if isinstance(module, lora.LoraLayer) and not isinstance(module, lora.ParamWrapper)
    }

    def called(module: nn.Module, _: object) -> None:
        idle.pop(module, None)

    hooks = [module.register_forward_pre_hook(called) for module in idle]
    stock = probe.read(Path())
    for hook in hooks:
        hook.remove()
    if names := sorted({name.rpartition(".")[2] for name in idle.values() if "experts." not in name}):
        cause = f"adapter.target_modules: the model never calls {listing(names)}, so an adapter there would not train."
        raise InputError(f"{cause}\n  List the other layers in adapter.target_modules.")
    if not stock.scores.isfinite().all():
        raise RunError("The base model's own output is not finite.\n  Check its weights, or use bf16 or fp32.")
    return stock


def _rounding_noise(probe: Probe, stock: Reading) -> Distance:
    """How far the stock results move when the embeddings are off in their last bit.

    Padding alone is no measure of that: where the kernels are the same for both shapes, it changes nothing at all.
    """
    step = torch.finfo(probe.scorer.compute_dtype).eps

    def nudge(_: nn.Module, __: object, output: Tensor) -> Tensor:
        signs = 1 - 2 * (torch.arange(output.shape[-1], device=output.device) % 2)
        return (output.float() * (1 + step * signs)).to(output.dtype)

    with probe.scorer.model.get_input_embeddings().register_forward_hook(nudge):
        noise = probe.distance(Path(), stock)
    return Distance(0.0, 0.0) if noise.failure else noise


def _require_causal(examples: list[Example], stock: Tensor, tolerance: float) -> None:
    """The first two sequences share six tokens, so a model that cannot see ahead scores those alike."""
    second = examples[0].sequences[0].targets
    if (stock[:5] - stock[second : second + 5]).abs().mean() > tolerance:
        raise InputError("base_model: it sees the tokens that it is to predict.\n  Give a causal language model.")


def _head_is_ordinary(probe: Probe) -> bool:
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
    return torch.allclose(head.Transform.of(probe.scorer.config)(seen[0]), seen[1].float(), slack, slack)
