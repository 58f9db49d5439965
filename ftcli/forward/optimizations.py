"""The forward pass's table of optimizations, with the check of each. Extensions and generation/ add further entries.

A short probe cannot see every fault. So unknown layer types are refused here, and unknown arguments of attention are
refused in attention/dispatch.py.
"""

from functools import partial

import torch
from torch import Tensor, nn

from ftcli.errors import listing
from ftcli.forward.compile import compile_layers, keep_kernels_between_runs
from ftcli.forward.fused.layers import fuse_layers
from ftcli.forward.gpu_optimizations import ATTENTION_KERNELS, FP8, LIGER, TRAINING_GRAPHS, check_attention
from ftcli.forward.head.logits import Transform, is_supported
from ftcli.forward.probe import Probe
from ftcli.forward.tolerances import TOLERANCES
from ftcli.forward.verify import Optimization, RunFacts, Undo
from ftcli.model.positions import rope_depends_on_length
from ftcli.model.structure import image_modules, is_bidirectional

_KNOWN_LAYER_TYPES = {
    *("full_attention", "sliding_attention", "chunked_attention"),
    *("linear_attention", "conv", "hybrid", "hybrid_sliding"),
    *("mlp", "moe"),
}


def _check_chunked_head(probe: Probe) -> str:
    if not probe.scorer.predicts_tokens:
        return ""
    if not is_supported(probe.scorer.model.get_output_embeddings()):
        return "its output layer is of an unknown kind"
    return probe.fault() or _large_logits_fault(probe)


def _large_logits_fault(probe: Probe) -> str:
    """Plants large outputs in the head, since the probe's logits may be too small to show a soft-cap."""
    scorer = probe.scorer
    seen: list[Tensor] = []

    def plant(_: nn.Module, __: object, output: Tensor) -> Tensor:
        seen.append(torch.linspace(-100, 100, output.shape[-1]).to(output).expand_as(output))
        return seen[0].clone()

    with (
        probe.using(()),
        scorer.model.get_output_embeddings().register_forward_hook(plant),
        scorer.model.register_forward_hook(lambda _, __, output: seen.append(output.logits)),
    ):
        scorer(probe.batch(probe.examples[:1]))
    planted, logits = seen
    tolerance = TOLERANCES[scorer.compute_dtype].tensors
    ours = Transform.of(scorer.config)(planted)
    if ours.shape == logits.shape and torch.allclose(ours, logits.float(), tolerance, tolerance):
        return ""
    return "it transforms large logits in an unknown way"


def _sharing_blocker(run: RunFacts) -> str | None:
    return "a prefix's hidden states depend on the tokens after it" if is_bidirectional(run.config) else None


def _check_prefix_tree(probe: Probe) -> str:
    unknown = set(getattr(probe.scorer.config, "layer_types", None) or ()) - _KNOWN_LAYER_TYPES
    return f"it has {listing(sorted(unknown))} layers" if unknown else probe.fault()


def _install_fused_layers(probe: Probe) -> Undo:
    model = probe.scorer.model
    # The probe does not run a vision tower, so it could not show a fault there.
    tower = {part for module in image_modules(model).values() for part in module.modules()}
    return fuse_layers(model, partial(probe.scorer, probe.batch(probe.examples[:1])), spared=tower)


def _prefix_cache_blocker(run: RunFacts) -> str | None:
    if run.is_sharded:
        return "the model is sharded"
    return "RoPE changes with the length of a pass" if rope_depends_on_length(run.config) else None


def _install_compiler(probe: Probe) -> None:
    active = probe.scorer.optimizations
    probe.prefer_training_mode()
    keep_kernels_between_runs()
    compile_layers(probe.scorer.model, active.compiler, active.last_layer)


FORWARD_OPTIMIZATIONS = (
    Optimization(
        "padding",
        "Several sequences share a forward pass as padded rows. Without it, they go one at a time.",
        check=lambda probe: probe.padding_fault,
        on_fault="warn",
        message="with padding {}",
    ),
    Optimization(
        "chunked_head",
        "The output layer is applied only at the targets, a chunk at a time.",
        check=_check_chunked_head,
        on_fault="warn",
        message="this model computes its logits in a non-standard way",
    ),
    Optimization(
        "prefix_tree",
        "A micro-batch is one row without padding, in which each shared prefix is computed once.",
        check=_check_prefix_tree,
        blocker=_sharing_blocker,
        on_fault="warn",
        message="the prefix tree does not suit this model: {}",
    ),
    Optimization(
        "token_dedup",
        "In padded rows, linear layers compute each distinct prefix once.",
        requires=("padding",),
        fallback_for="prefix_tree",
        blocker=_sharing_blocker,
    ),
    Optimization(
        "cascade",
        "Attention runs in dense and causal blocks, with no mask.",
        check=partial(check_attention, kernel="cascade"),
        requires=("prefix_tree",),
        on_fault="warn",
        message="attention without masks does not suit this model or device: {}",
    ),
    *ATTENTION_KERNELS,
    Optimization(
        "fused_layers",
        "LoRA layers, RMS norms, RoPE and gated MLPs make and keep fewer tensors.",
        install=_install_fused_layers,
        on_fault="warn",
        message="the fused layers do not suit this model: {}",
    ),
    LIGER,
    Optimization(
        "last_layer",
        "The last layer's MLP skips the tokens that predict no target.",
        check=lambda probe: probe.prompted.fault(summed=probe.scorer.predicts_tokens),
        requires=("prefix_tree",),
    ),
    Optimization(
        "prefix_cache",
        "A pass can continue from the keys and values of an earlier pass, as a chat's next turn does.",
        check=lambda probe: probe.prompted.fault(prefix_apart=True),
        requires=("prefix_tree",),
        blocker=_prefix_cache_blocker,
    ),
    Optimization(
        "carried_prefix",
        "A prefix that several micro-batches share is computed once for them all, on the ddp engine.",
        check=lambda probe: "",  # prefix_cache has checked its gradients too
        requires=("prefix_cache",),
        blocker=lambda run: None if run.engine == "ddp" else "the engine reduces each pass's gradients as they come",
    ),
    Optimization(
        "compile",
        "The layers and the loss are compiled with torch.compile, as `engine.compile` chooses.",
        blocker=lambda run: None if run.allows_compiling else "engine.compile is off",
        install=_install_compiler,
        on_fault="warn",
        message="compiling does not suit this model or machine: {}",
        title="compiling",
        race="compile",
    ),
    FP8,
    TRAINING_GRAPHS,
)
