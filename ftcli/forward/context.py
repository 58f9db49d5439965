"""The state of one forward pass, which the Scorer and its extensions share."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ftcli.data.packing import Batch, Indices, Targets
from ftcli.forward.active_optimizations import ActiveOptimizations
from ftcli.forward.attention.plan import AttentionPlan
from ftcli.forward.transfer import on_device
from ftcli.model.structure import body_of


class SharedActivation:
    """Tensors that are computed once and read by several passes, such as a prefix's keys or an image's features.

    The passes read copies that are cut off from the graph. Gradients add up in the copies, and go back only once.
    """

    def __init__(self) -> None:
        self.originals: dict[Tensor, Tensor] = {}  # by their copies

    def share(self, original: Tensor) -> Tensor:
        """Returns the copy for the passes to read. A tensor that needs no gradient is returned as it is."""
        if not original.requires_grad:
            return original
        copy = original.detach().float().requires_grad_()  # so that its gradient adds up in fp32
        self.originals[copy] = original
        return copy

    def backward(self) -> None:
        """Sends the gradients that the copies have gathered back through the graph that made the originals."""
        reached = [copy for copy in self.originals if copy.grad is not None]
        if reached:
            torch.autograd.backward([self.originals[copy] for copy in reached], [copy.grad for copy in reached])


@dataclass
class Measurements:
    """Tensors that extensions measure in a pass. They are combined over a step's passes and over all ranks."""

    sums: dict[str, Tensor] = field(default_factory=dict)  # each token counts once for each sequence that has it
    maxima: dict[str, Tensor] = field(default_factory=dict)

    def add(self, other: "Measurements", times: int = 1) -> None:
        """Adds `times` the other's sums to these sums, and keeps the larger of each pair of maxima."""
        for name, value in other.sums.items():
            self.sums[name] = self.sums.get(name, 0) + value * times
        for name, value in other.maxima.items():
            self.maxima[name] = torch.maximum(self.maxima.get(name, value), value)

    def on_the_way_to_cpu(self) -> "Measurements":
        """Returns a copy in CPU memory. From a GPU, it has its values only once a later Download has arrived."""
        sums, maxima = (
            {name: value.to("cpu", non_blocking=value.is_cuda) for name, value in group.items()}
            for group in (self.sums, self.maxima)
        )
        return Measurements(sums, maxima)


class ExtraLoss(NamedTuple):
    """A pass's part of a loss that is added to the objective. The parts are summed over the step's passes and ranks."""

    value: Tensor  # a scalar. Its sum is logged, without the coefficient
    coefficient: float


@dataclass
class RecurrentStates:
    """What the model's recurrent layers remember while sampling, with a row for each sample."""

    prompt_of_row: Sequence[int]
    by_layer: dict[nn.Module, Any] = field(default_factory=dict)  # each state has `select_rows` and `bytes_per_row`

    def keep_rows(self, rows: Indices, device: torch.device) -> None:
        """Keeps these rows, in this order, and drops the others."""
        self.prompt_of_row = [self.prompt_of_row[row] for row in rows]
        index = on_device(rows, device)
        self.by_layer = {layer: state.select_rows(index) for layer, state in self.by_layer.items()}


@dataclass(eq=False)
class ForwardContext:
    """The state of one pass, from before its forward pass to the end of its backward pass."""

    model: Any
    device: torch.device
    optimizations: ActiveOptimizations
    batch: Batch | None  # None in a step of decoding, and when the stock model is called directly
    targets: Targets | None  # the targets that this rank scores. None while sampling
    recurrent_states: RecurrentStates | None  # only while sampling with the cache

    # `before_forward` may change these.
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    attention: AttentionPlan | None = None  # None unless the batch is a prefix tree
    token_range: slice | None = None  # the tokens that this rank computes, if not all. It may end in padding
    target_range: slice | None = None  # likewise, where `targets` are among the batch's
    position_shift: Callable[[Indices], int] | None = None  # for a prompt: how far it moves later tokens' positions

    # `after_forward` may read and change these.
    outputs: dict[str, Sequence[Tensor]] = field(default_factory=dict)  # see `record`
    chosen_experts: dict[int, Tensor] = field(default_factory=dict)  # by layer, [tokens, chosen], if they are recorded
    scores: tuple[Tensor, ...] = ()  # what the head gave: values for each target, and any weighted sums
    extra_losses: dict[str, ExtraLoss] = field(default_factory=dict)  # by the name of their metric
    measurements: Measurements = field(default_factory=Measurements)
    finished_activations: list[SharedActivation] = field(default_factory=list)  # no later pass reads them
    is_replayed: bool = False  # from CUDA graphs, so that no hook of a module or a parameter has run

    hooks: ExitStack = field(default_factory=ExitStack)  # module hooks that are removed when the pass is over

    @property
    def step_tokens(self) -> int:
        """The length of all the sequences in the optimizer step, with their prompts, on all ranks.

        It is 0 in evaluation and sampling. A step's dry run has it too, and a check may set it to act as a step.
        """
        return self.batch.step_tokens if self.batch else 0

    def token_counts(self) -> Tensor:
        """Returns how many sequences have each token that this rank computes, [tokens]. Padding gets 0.

        Weight a sum over tokens by these counts, and the layout of the batch cannot change it.
        """
        assert self.batch is not None
        counts = self.batch.token_counts()
        if self.token_range:
            counts = np.pad(counts, (0, self.token_range.stop))[self.token_range]
        return on_device(counts, self.device)

    def record(self, name: str) -> None:
        """Has the coming forward pass put one of transformers' optional outputs, such as router_logits, in `outputs`.

        `outputs[name]` then has a tensor for each layer that gives it. It stays empty if the model has no such output.
        """

        def keep(_: nn.Module, __: object, output: Any) -> None:
            self.outputs[name] = getattr(output, name, None) or ()

        self.outputs[name] = ()
        for part in (body_of(self.model), self.model.get_decoder()):
            if name in (getattr(part, "can_record_outputs", None) or ()):
                self.model_kwargs[f"output_{name}"] = True
                self.hooks.enter_context(part.register_forward_hook(keep))
                return
