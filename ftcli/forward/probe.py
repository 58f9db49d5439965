"""Passes a few short sequences through a model, and measures how far its scores and gradients are from the stock ones.

The gradients are those of the head, of the last two layers that train, and of the last layer with a token mixer. They
have come back through every optimization, but not through so many layers that half precision would hide a fault.
They are taken with `autograd.grad`, which leaves nothing in the parameters or in an engine's buffers.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn

from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import Batch, Packer, SharedPrefix
from ftcli.data.shared_prefix import without_prefix
from ftcli.errors import InputError, RunError, first_line, is_out_of_memory, listing
from ftcli.forward.attention.dispatch import UnsupportedError
from ftcli.forward.scorer import Scorer
from ftcli.forward.tolerances import TOLERANCES, Distance, mean_difference, score_size, scores_fault, worst_error
from ftcli.forward.transfer import on_device
from ftcli.model.structure import head_of, text_blocks, text_modules, token_mixers

T = TypeVar("T")
PROBE_TEXT = (
    "The ferry left at nine, so Ada walked north past the old mill and counted 47 boats before it began to rain."
)
# Each sequence is some slices of the text's tokens. They fork early and late, one ends inside another, and one shares
# nothing. The first two share six tokens.
_SLICES = [[(0, 13)], [(0, 6), (14, 19)], [(0, 9)], [(0, 2), (17, 24)], [(11, 18)]]
_PROMPT_TOKENS = 5  # the first three sequences share these
_TOKENS_BEFORE_AN_IMAGE = 2


class Reading(NamedTuple):
    """A model's scores and gradients on the probe."""

    scores: Tensor  # sequence after sequence, on the CPU
    gradients: dict[str, Tensor]  # of the mean score. Empty if nothing trains


def fault_or_failure(check: Callable[[], str]) -> str:
    """Runs a check that returns a fault in words. If the check raises, returns that failure in words instead."""
    try:
        return check()
    except UnsupportedError as error:
        return str(error)
    except Exception as error:  # a model that we do not know may fail in any way
        if is_out_of_memory(error) or isinstance(error, InputError):
            raise
        return f"it fails ({first_line(error)[:80]})"


@dataclass
class Probe:
    """The sequences on which optimizations are verified, and the reference that they must match."""

    scorer: Scorer
    ids: list[int]  # PROBE_TEXT's tokens
    images: Sequence[list[int]] = ()  # the tokens of two images, if the model is given images
    gather: Callable[[Any], list[Any]] = lambda value: [value]  # returns every rank's value
    has_prompt: bool = False  # whether the sequences begin with one prompt, which is not scored
    step_tokens: int = 0  # above 0, its passes act as those of a training step
    is_training: bool = False  # whether its passes have the model in training mode

    # `calibrate` sets these.
    reference: Reading = Reading(torch.empty(0), {})  # noqa: RUF009
    tolerance: Distance = Distance(0.0)  # noqa: RUF009
    padding_fault: str = ""

    def share(self, value: T) -> T:
        """Returns the first rank's value on every rank, so that rounding cannot make the ranks decide differently."""
        shared: T = self.gather(value)[0]
        return shared

    def any_fault(self, fault: str | None) -> str:
        """Returns on every rank the first fault that any rank has, since only some may lack a library or a compiler."""
        return next(filter(None, self.gather(fault)), "")

    @cached_property
    def examples(self) -> list[Example]:
        """The probe's sequences. The third differs from the first by any image, and the fourth has no image."""
        first, second = self.images or ([], [])
        rows = [[self.ids[i % len(self.ids)] for part in slices for i in range(*part)] for slices in _SLICES]
        if self.has_prompt:
            return [_example(row, _PROMPT_TOKENS, first) for row in rows[:3]]
        return [_example(row, 1, image) for row, image in zip(rows, [first, first, second, [], second], strict=True)]

    @cached_property
    def prompted(self) -> "Probe":
        """A probe whose sequences share an unscored prompt. Its reference is this model without skipping the prompt."""
        probe = replace(self, has_prompt=True)
        with self.using(self.scorer.optimizations.names - {"last_layer"}):
            probe.reference = probe.read()
        return probe

    @contextmanager
    def using(self, names: Iterable[str]) -> Iterator[None]:
        """Switches exactly these optimizations on meanwhile."""
        before = self.scorer.optimizations.names
        self.scorer.optimizations.use(names)
        try:
            yield
        finally:
            self.scorer.optimizations.use(before)

    def batch(self, examples: Sequence[Example] | None = None) -> Batch:
        """Lays the probe's examples, or these, out as one micro-batch for the optimizations that are on."""
        return replace(self._packer().batch(examples or self.examples), step_tokens=self.step_tokens)

    def _packer(self) -> Packer:
        return Packer.using(self.scorer.optimizations.names, budget=0)

    def calibrate(self) -> None:
        """Reads the stock model as the reference, and sets the tolerance from its rounding noise.

        Raises if the model cannot be trained at all: it is not causal, is not finite, or never calls an adapter.
        """
        self.scorer.optimizations.use(())
        with _requiring_adapters_to_run(self.scorer.model):
            self.reference = self.read()
        scores = self.reference.scores
        if not scores.isfinite().all():
            raise RunError("The base model's own output is not finite.\n  Check its weights, or use bf16 or fp32.")

        least = TOLERANCES[self.scorer.compute_dtype]
        self.tolerance = Distance(least.scores * score_size(scores), least.gradients)
        fault_or_failure(self._allow_for_rounding)
        with self.using({"padding"}):
            self.padding_fault = fault_or_failure(self._allow_for_padding)

        # The first two sequences share six tokens, so a model that cannot see ahead scores those alike.
        second = self.examples[0].sequences[0].targets
        sees_ahead = mean_difference(scores[:5], scores[second : second + 5]) > 3 * self.tolerance.scores
        if sees_ahead and self.scorer.predicts_tokens:
            raise InputError("base_model: its tokens attend to later tokens.\n  Give a causal language model.")

    def _allow_for_rounding(self) -> str:
        """Widens the tolerance by how far the stock results move when the embeddings are off in their last bit.

        Padding alone is no measure of that: where the kernels are the same for both shapes, it changes nothing at all.
        """
        epsilon = torch.finfo(self.scorer.compute_dtype).eps

        def nudge(_: nn.Module, __: object, output: Tensor) -> Tensor:
            signs = 1 - 2 * (torch.arange(output.shape[-1], device=output.device) % 2)
            return (output.float() * (1 + epsilon * signs)).to(output.dtype)

        with self.scorer.model.get_input_embeddings().register_forward_hook(nudge):
            self.tolerance = self.tolerance.at_least(self.distance().times(3))
        return ""

    def _allow_for_padding(self) -> str:
        """Widens the tolerance by what padding changes, or returns a fault if that is more than rounding."""
        distance = self.distance()
        fault = distance.fault(self.tolerance.times(3))
        if not fault:
            self.tolerance = self.tolerance.at_least(distance.times(3))
        return fault

    def fault(self, summed: bool = False, prefix_apart: bool = False) -> str:
        """Says in words how the model differs from the reference now. Returns an empty string if it does not."""
        return self.distance(summed, prefix_apart).fault(self.tolerance)

    def distance(self, summed: bool = False, prefix_apart: bool = False) -> Distance:
        """Measures how far the model's scores and gradients are from the reference now. See `read` for the options."""
        reading = self.read(summed, prefix_apart)
        expected = self.reference.scores.mean() if summed else self.reference.scores
        gradients = self.share(worst_error(reading.gradients, self.reference.gradients))
        return Distance(mean_difference(reading.scores, expected), gradients)

    def read(self, summed: bool = False, prefix_apart: bool = False) -> Reading:
        """Runs the sequences through the model, with the optimizations that are on.

        With `summed`, the only score is the mean, which the Scorer sums itself. With `prefix_apart`, the prompt has a
        separate pass.
        """
        targets = sum(example.sequences[0].targets for example in self.examples)
        found: list[Tensor] = []
        gradients: dict[str, Tensor] = {}
        for examples in self._micro_batches():
            batch = self.batch(examples)
            if prefix_apart:
                first = examples[0].sequences[0]
                batch = without_prefix(batch, SharedPrefix(first.ids[: np.flatnonzero(first.weights)[0] - 1]))
            with torch.enable_grad(), self._mode(), _watched_parameters(self.scorer.model) as watched:
                scores = _as_numbers(self.scorer(batch, summed=summed)[0])
                mean = scores.sum() / targets
            if mean.requires_grad and watched:
                shared = batch.prefix.caches[self.scorer].activation.originals if batch.prefix else {}
                for name, gradient in _gradients(mean, watched, shared):
                    gradients[name] = gradient.float() + gradients.get(name, 0)
            self.scorer.end_pass()
            in_order = np.argsort(batch.targets.sequence, kind="stable")
            found.append(mean.detach().cpu()[None] if summed else scores.detach().cpu()[in_order])
        return Reading(self.share(torch.cat(found).sum() if summed else torch.cat(found)), gradients)

    def prefer_training_mode(self) -> None:
        """Runs later passes in training mode, unless the model is frozen, is checkpointed or draws dropout there.

        torch compiles a layer for each mode. So this proves the code that will train, and saves compiling the other.
        """
        model = self.scorer.model
        is_checkpointed = any(getattr(part, "gradient_checkpointing", False) for part in model.modules())
        is_frozen = not any(parameter.requires_grad for parameter in model.parameters())
        if is_checkpointed or is_frozen or self.images:  # a vision tower's batch norms would learn from the probe
            return
        in_training = replace(self, is_training=True)
        with torch.random.fork_rng([self.scorer.device] if self.scorer.device.type == "cuda" else []):
            first, second = (in_training.read().scores for _ in range(2))
        fault = scores_fault(first, self.reference.scores, self.tolerance.scores)
        self.is_training = torch.equal(first, second) and not fault

    @contextmanager
    def _mode(self) -> Iterator[None]:
        if self.is_training:
            self.scorer.train()
        try:
            yield
        finally:
            if self.is_training:
                self.scorer.eval()

    def _micro_batches(self) -> list[list[Example]]:
        packer = self._packer()
        if packer.name == "single":
            return packer.cut(self.examples)
        if packer.name == "padded" and self.images:  # with an image in each row, all would take more memory than a step
            return [self.examples[start : start + 2] for start in range(0, len(self.examples), 2)]
        return [self.examples]


def _as_numbers(scores: Tensor) -> Tensor:
    """Returns one number for each target. A row of outputs is summed with random signs, since a norm fixes its sum."""
    if scores.ndim < 2:
        return scores
    outputs = scores.shape[1]
    signs = np.random.RandomState(0).choice([-1.0, 1.0], outputs) / outputs**0.5
    return scores @ on_device(signs, scores.device, scores.dtype)


def _example(row: list[int], unscored: int, image: list[int]) -> Example:
    before = _TOKENS_BEFORE_AN_IMAGE
    weights = [0.0] * unscored + [1.0] * (len(row) - unscored)
    ids = row[:before] + image + row[before:]
    return Example("probe", (TokenSequence.of(ids, weights[:before] + [0.0] * len(image) + weights[before:]),))


def _gradients(loss: Tensor, watched: dict[str, Tensor], shared: dict[Tensor, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields the parts of each watched parameter's gradient.

    `shared` has a cached prefix's keys and values, by their copies. What reaches a copy goes on through the prefix.
    """
    parameters = list(watched.values())
    found = torch.autograd.grad(loss, [*parameters, *shared], allow_unused=True)
    parts = list(zip(watched, found, strict=False))
    of_shared = zip(shared.values(), found[len(watched) :], strict=True)
    reached = {original: gradient for original, gradient in of_shared if gradient is not None}
    if reached:
        through_prefix = torch.autograd.grad(list(reached), parameters, list(reached.values()), allow_unused=True)
        parts += zip(watched, through_prefix, strict=True)
    return ((name, gradient) for name, gradient in parts if gradient is not None)


@contextmanager
def _watched_parameters(model: Any) -> Iterator[dict[str, Tensor]]:
    """Collects the parameters during a forward pass, which is the only time that a sharded model has them whole."""
    watched: dict[str, Tensor] = {}
    mixers = set(token_mixers(model))
    trained = [block for block in text_blocks(model) if any(p.requires_grad for p in block.parameters())]
    with_mixer = [block for block in trained if mixers.intersection(block.modules())]

    def watch(module: nn.Module | None, prefix: str, *_: object) -> None:
        if module is None:
            return
        for name, parameter in module.named_parameters(prefix):
            is_one_expert = re.search(r"experts\.\d", name)  # rounding may send its only token elsewhere
            if parameter.requires_grad and not is_one_expert:
                watched[name] = parameter

    with ExitStack() as hooks:
        first_to_run = model.get_input_embeddings()
        hooks.enter_context(first_to_run.register_forward_pre_hook(partial(watch, head_of(model), "head")))
        for index, block in enumerate(dict.fromkeys([*with_mixer[-1:], *trained[-2:]])):
            hooks.enter_context(block.register_forward_pre_hook(partial(watch, block, str(index))))
        yield watched


@contextmanager
def _requiring_adapters_to_run(model: Any) -> Iterator[None]:
    """Raises afterwards if the passes within it have never called some LoRA layer, which would then not train."""
    idle: dict[nn.Module, str] = {
        module: name
        for name, module in text_modules(model).items()
        if isinstance(module, lora.LoraLayer) and not isinstance(module, lora.ParamWrapper) and "experts." not in name
    }

    def note_call(module: nn.Module, _: object) -> None:
        idle.pop(module, None)

    with ExitStack() as hooks:
        for module in idle:
            hooks.enter_context(module.register_forward_pre_hook(note_call))
        yield
    if idle:
        names = listing(sorted({name.rpartition(".")[2] for name in idle.values()}))
        cause = f"adapter.target_modules: the model never calls {names}, so an adapter there would not train."
        raise InputError(f"{cause}\n  List the other layers in adapter.target_modules.")
