"""The entries of the table of optimizations that are for NVIDIA GPUs, with the check of each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcli.data.example import Example
from ftcli.forward.attention import flash
from ftcli.forward.attention.checks import kernel_fault
from ftcli.forward.attention.plan import GPU_KERNELS
from ftcli.forward.fused import fp8, liger
from ftcli.forward.probe import Probe, fault_or_failure
from ftcli.forward.tolerances import TOLERANCES, Distance, mean_difference, relative_error, scores_fault, worst_error
from ftcli.forward.verify import Optimization, RunFacts, Undo
from ftcli.model.structure import setting, text_modules

_MAX_FLEX_KERNELS = 4
_HOPPER = (9, 0)
MANY_ROWS = 1 << 15  # from here on, Liger has another kernel for a narrow norm, such as that of a head's queries
_COMPARED_OF_A_GRADIENT = 4096  # elements, so that the check of the graphs holds no second copy of all gradients


def check_attention(probe: Probe, kernel: str) -> str:
    """Compares a kernel with masked attention for each kind of layer, and then runs the probe."""
    kinds = set(probe.scorer.optimizations.attention_kinds)
    if kernel == "flex" and len(kinds) > _MAX_FLEX_KERNELS:
        return f"its layers would need {len(kinds)} kernels"
    # No rank may raise before `any_fault`, or the others would wait there.
    fault = fault_or_failure(partial(kernel_fault, kernel, kinds, probe.scorer.device))
    return probe.any_fault(fault) or probe.fault()


def _attention_blocker(run: RunFacts, kernel: str) -> str | None:
    if not run.allows_gpu_attention:
        return "it is for NVIDIA GPUs from Ampere on, with engine.attention: auto"
    if not setting(run.config, "num_attention_heads"):
        return "the model has no attention"
    if kernel == "flex":
        return None
    if run.dtype not in flash.TYPES:
        return "it is for half precision"
    if kernel != "flash2" and run.capability < _HOPPER:
        return "it is for GPUs from Hopper on"
    return None if kernel == "cudnn" or flash.is_installed(kernel) else "it is not installed"


def _attention(kernel: str, title: str, summary: str) -> Optimization:
    return Optimization(
        kernel,
        summary,
        check=partial(check_attention, kernel=kernel),
        requires=("prefix_tree",),
        blocker=partial(_attention_blocker, kernel=kernel),
        on_fault="skip" if kernel == "cudnn" else "warn",  # cuDNN takes fewer kinds of head, and FlashAttention follows
        message=f"{title} does not suit this model or GPU: {{}}",
        title=title,
        race="" if kernel == "flex" else "attention",  # FlexAttention is what the others are timed against
    )


ATTENTION_KERNELS = (
    _attention("flex", "FlexAttention", "Attention is one block-sparse FlexAttention kernel, for any tree."),
    _attention(
        "flash2", "FlashAttention", "Attention is torch's variable-length FlashAttention, if rows share little."
    ),
    _attention("flash3", "FlashAttention 3", "FlashAttention 3 replaces version 2, if it is installed."),
    _attention("flash4", "FlashAttention 4", "FlashAttention 4 replaces versions 2 and 3, if it is installed."),
    _attention("cudnn", "cuDNN", "Attention is cuDNN's, for one sequence, or for long rows of about one length."),
)


def _liger_blocker(run: RunFacts) -> str | None:
    if not run.is_on_cuda:
        return "it is for NVIDIA GPUs"
    return None if liger.is_installed() else "it is not installed"


def _install_liger(probe: Probe) -> Undo:
    active = probe.scorer.optimizations
    active.cross_entropy = liger.log_probs
    # The probe does not run a vision tower, so it could not show a fault there.
    return liger.use_kernels(text_modules(probe.scorer.model).values(), lambda: "liger" in active)


def _check_liger(probe: Probe) -> str:
    return probe.any_fault(fault_or_failure(partial(_narrow_norm_fault, probe))) or probe.fault()


def _narrow_norm_fault(probe: Probe) -> str:
    def ours(rows: Tensor, weight: Tensor) -> Tensor:
        return liger.rms_norm(rows, weight, 1e-6, has_offset=False)

    def torchs(rows: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(rows.float(), weight.shape, weight.float(), 1e-6).to(rows.dtype)

    return _fault_on_noise(probe, ours, torchs, (MANY_ROWS, 128), (128,))


@torch.enable_grad()
def _fault_on_noise(
    probe: Probe, ours: Callable[..., Tensor], reference: Callable[..., Tensor], *shapes: tuple[int, ...]
) -> str:
    """Compares two functions of random tensors of these shapes, in their results and gradients."""
    scorer = probe.scorer
    rng = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=rng).to(scorer.device, scorer.compute_dtype) for shape in shapes]
    results = [function(*(x.requires_grad_() for x in inputs)) for function in (ours, reference)]
    upstream = torch.randn(results[1].shape, generator=rng).to(results[1])
    found, expected = ([result, *torch.autograd.grad(result, inputs, upstream.clone())] for result in results)
    error = torch.tensor(list(map(relative_error, found, expected))).max()
    return "" if error <= TOLERANCES[scorer.compute_dtype].tensors else f"a kernel differs by {error:.1e}"


LIGER = Optimization(
    "liger",
    "Cross-entropy is Liger's Triton kernel. So are RMS norms, RoPE and the gate, unless the layers are compiled.",
    check=_check_liger,
    blocker=_liger_blocker,
    install=_install_liger,
    on_fault="warn",
    message="Liger's kernels do not suit this model or GPU: {}",
    title="Liger's kernels",
    race="liger",
)


def _install_fp8(probe: Probe) -> None:
    active = probe.scorer.optimizations
    fp8.use_products(probe.scorer.model, lambda: active.is_fp8_on)


def _check_fp8(probe: Probe) -> str:
    """Compares the device's products with emulated products, and then the model's scores with the stock model's."""
    scorer = probe.scorer
    if not fp8.large_layers(scorer.model):
        return f"it has no linear layer whose sides are multiples of 16 and at least {fp8.NARROWEST}"

    def emulated(x: Tensor, weight: Tensor) -> Tensor:
        return fp8.linear(x.cpu(), weight.cpu()).to(x.device)

    on_noise = partial(_fault_on_noise, probe, fp8.linear, emulated, (99, 256), (384, 256))
    fault = probe.any_fault(fault_or_failure(on_noise))
    if fault:
        return fault

    def in_a_step() -> str:
        scores = replace(probe, step_tokens=1).read().scores
        return scores_fault(scores, probe.reference.scores, TOLERANCES[scorer.compute_dtype].sampling)

    fault = fault_or_failure(in_a_step)
    if fault and "compile" in scorer.optimizations:
        scorer.optimizations.give_up_compiling(RuntimeError(f"with FP8, {fault}"))
        return in_a_step()
    return fault


FP8 = Optimization(
    "fp8",
    "A training step's large products are in FP8, with `trainer.precision: fp8`.",
    check=_check_fp8,
    blocker=lambda run: None if run.uses_fp8 else "trainer.precision is not fp8",
    install=_install_fp8,
    on_fault="error",
    message="trainer.precision: fp8 does not suit this model or GPU: {}.\n  Write bf16.",
)


def _graphs_blocker(run: RunFacts) -> str | None:
    if not (run.is_on_cuda and run.allows_gpu_attention):
        return "they are for NVIDIA GPUs from Ampere on, with engine.attention: auto"
    if not all(extension.is_replayable for extension in run.extensions):
        return "the model or the recipe runs Python during a pass, which a CUDA graph cannot record"
    return run.why_not_replay


def _check_graphs(probe: Probe) -> str:
    """Compares a padded pass with the stock model, and then a replay on another tree with that padded pass."""
    scorer = probe.scorer
    replay = scorer.optimizations.replay
    names = scorer.optimizations.names
    with_flex = names - set(GPU_KERNELS) | (names & {"flex"})
    try:
        replay.records = False
        fault = probe.fault()
        trials = [(names, probe.examples)]
        if with_flex != names:
            trials.append((with_flex, probe.examples))
        if "cudnn" in names:
            trials.append((names, probe.examples[:1]))
        for tried, examples in trials:
            with probe.using(tried):
                fault = fault or probe.any_fault(fault_or_failure(partial(_replay_fault, probe, examples)))
        return fault
    finally:
        replay.records = True
        scorer.drop_pass()
        scorer.eval().zero_grad()


def _replay_fault(probe: Probe, examples: Sequence[Example]) -> str:
    replay = probe.scorer.optimizations.replay
    replay.records = False
    expected_scores, expected = _training_pass(probe, examples)
    replay.records = True
    _training_pass(probe, examples[1:] or probe.examples[-1:])  # the graphs are recorded on another tree
    scores, found = _training_pass(probe, examples)
    return Distance(mean_difference(scores, expected_scores), worst_error(found, expected)).fault(probe.tolerance)


@torch.enable_grad()
def _training_pass(probe: Probe, examples: Sequence[Example]) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the scores of a pass as a step would run it, and a sample of each gradient."""
    scorer = probe.scorer.train()
    scorer.zero_grad()
    with torch.random.fork_rng([scorer.device]):
        torch.manual_seed(0)
        scores = scorer(replace(probe.batch(examples), step_tokens=1)).log_probs
        if scores.requires_grad:
            scores.mean().backward()
    scorer.end_pass()
    gradients = {name: p.grad.flatten() for name, p in scorer.named_parameters() if p.grad is not None}
    samples = {name: x[:: 1 + len(x) // _COMPARED_OF_A_GRADIENT].clone() for name, x in gradients.items()}
    return scores.detach(), samples


TRAINING_GRAPHS = Optimization(
    "training_graphs",
    "The model's body is recorded as CUDA graphs, forward and backward, and replayed in each training pass.",
    check=_check_graphs,
    requires=("prefix_tree", "chunked_head"),
    blocker=_graphs_blocker,
    message="a training pass cannot be replayed as a CUDA graph: {}",
    title="CUDA graphs",
    race="graphs",
)
