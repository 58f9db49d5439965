"""What the loop needs from an engine, and what all engines do alike.

An engine sums gradients over micro-batches and ranks. Its state goes in and out under the model's own names, as
whole tensors or as runs of their elements, so any engine on any number of ranks can go on from any other's checkpoint.
Every method here is collective: all ranks call it, in the same order.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import Packer
from ftcli.engines.ranks import Ranks, slice_of_elements
from ftcli.errors import InputError
from ftcli.forward.scorer import Scorer
from ftcli.model.structure import checkpointable_blocks, is_on_meta_device
from ftcli.optim.two_stage import DIRECTION, WEIGHT, TwoStage
from ftcli.runs.checkpoints import Shard

_UNSAVED = {"step", DIRECTION, "qmap1", "qmap2"}  # the last two are bitsandbytes' constant tables
Read = Callable[[slice], Tensor]  # gives a span of one flattened tensor


@dataclass(frozen=True)
class Setup:
    """What every engine is built from."""

    scorer: Scorer
    ranks: Ranks
    optimizer: Callable[[Scorer], torch.optim.Optimizer]
    max_grad_norm: float | None


class Sharding(NamedTuple):
    """How a model's sharded weights are made whole on every rank for a while, so that its passes need no other rank."""

    whole_bytes: int
    gathered: Callable[[], AbstractContextManager[object]]  # within it, the Scorer is called directly


class Engine(ABC):
    """Holds the weights on the devices, sums their gradients, and applies the optimizer."""

    lockstep = True  # whether every rank must run the same number of forward and backward passes
    needs_gradients = True  # whether it cannot step without a backward pass
    sharding: Sharding | None = None

    def __init__(self, setup: Setup) -> None:
        """Subclasses call this once the model is where it will train."""
        self.scorer = setup.scorer
        self.ranks = setup.ranks
        self.max_grad_norm = setup.max_grad_norm
        self.optimizer = setup.optimizer(setup.scorer)
        self.trained = {name: p for name, p in self.scorer.model.named_parameters() if p.requires_grad}
        self.before_update: Callable[[], None] = lambda: None  # waits for whatever still reads its `shards`

    def score(self, *work: Any) -> Any:
        """Calls the Scorer, with whatever the engine must do around a forward pass."""
        return self.scorer(*work)

    def begin_passes(self) -> None:  # noqa: B027
        """Before a step's passes, or another attempt at them."""

    def expect_last_pass(self) -> None:  # noqa: B027
        """Nothing will add to this rank's gradient after the next backward pass. Not every rank need say so."""

    def end_passes(self) -> None:  # noqa: B027
        """Every rank calls it after each attempt. Then the gradient is the sum over all ranks."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Adds to the step's gradient."""

    def step(self, learning_rate: float, loss_scale: float) -> float:
        """Unscales and clips the gradient, applies it if it is finite, clears it, and returns its unclipped norm."""
        self.before_update()
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["rate"]
        norm = self._step(loss_scale)
        if math.isfinite(norm) and isinstance(self.optimizer, TwoStage):
            self.optimizer.finish(self, learning_rate)
        return norm

    @abstractmethod
    def _step(self, loss_scale: float) -> float: ...

    @abstractmethod
    def read(self, tensor: Tensor, slot: str = WEIGHT) -> Tensor:
        """The whole of one of the model's tensors, or of the optimizer's state for it."""

    @abstractmethod
    def write(self, parameter: Tensor, slot: str, value: Tensor) -> None:
        """Sets the whole of a parameter, or of the optimizer's state for it."""

    @contextmanager
    def outside_a_step(self) -> Iterator[None]:
        """For backward passes that are no part of a step, and so do not go through `backward`."""
        yield

    def add(self, parameter: Tensor, change: Tensor) -> None:
        """Adds to the whole of a parameter."""
        self.write(parameter, WEIGHT, self.read(parameter).to(change.device) + change)

    def weights(self, trained_only: bool) -> dict[str, Tensor]:
        """The model's state dict, in CPU memory on the first rank, and empty on the others. Tied weights stay tied."""
        state = self.scorer.model.state_dict(keep_vars=True)
        if trained_only:  # peft also saves the buffers of a module that trains whole
            state = {
                name: tensor for name, tensor in state.items() if tensor.requires_grad or ".modules_to_save." in name
            }
        return self._on_first_rank(state)

    def weights_by_layer(self) -> Iterator[dict[str, Tensor]]:
        """The same for the whole model: what lies outside its layers, and then one layer after another."""
        model = self.scorer.model
        state = model.state_dict(keep_vars=True)
        prefixes = tuple(f"{name}." for name in checkpointable_blocks(model))
        yield self._on_first_rank({name: tensor for name, tensor in state.items() if not name.startswith(prefixes)})
        for prefix in prefixes:
            yield self._on_first_rank({name: tensor for name, tensor in state.items() if name.startswith(prefix)})

    def _on_first_rank(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        whole = {}
        for tensor in dict.fromkeys(state.values()):
            value = self.read(tensor)
            if self.ranks.first:
                whole[tensor] = value.cpu()
        return {name: whole[tensor] for name, tensor in state.items()} if self.ranks.first else {}

    def shards(self, whole: bool = False) -> Iterator[tuple[str, Shard]]:
        """Yields this rank's shard of each trained weight and each tensor of optimizer state, by checkpoint key.

        With `whole`, each tensor is gathered in its turn instead. Shards may be views, which the next update changes.
        """
        for name, parameter in self.trained.items():
            for slot in self._slots(parameter):
                shard = Shard.whole(self.read(parameter, slot)) if whole else self._shard(parameter, slot)
                yield f"{slot}/{name}", shard
            for slot, tensor in self._unsharded(parameter).items():
                yield f"{slot}/{name}", Shard.whole(tensor) if whole else self._shard_of(tensor)

    def _shard(self, parameter: Tensor, slot: str) -> Shard:
        return self._shard_of(self.read(parameter, slot))

    def _shard_of(self, whole: Tensor) -> Shard:
        own = slice_of_elements(whole.shape, self.ranks.rank, self.ranks.size)
        return Shard(whole.flatten()[own], own.start, whole.numel())

    def _load(self, parameter: Tensor, slot: str, read: Read) -> None:
        """Calls `read` once, for what this rank holds."""
        self.write(parameter, slot, read(slice(None)))

    def restore(self, read: Callable[[str, slice], Tensor], step: int) -> None:
        """`read` gives a slice of a flattened tensor, by its key. Every rank asks for the same keys in turn."""
        # Optimizers make their state at the first update, so take one that changes nothing.
        if self.needs_gradients:
            self.backward_nothing()
        self.step(learning_rate=0.0, loss_scale=1.0)
        for name, parameter in self.trained.items():
            for slot in self._slots(parameter):
                self._load(parameter, slot, partial(read, f"{slot}/{name}"))
            for slot, whole in self._unsharded(parameter).items():
                whole.copy_(read(f"{slot}/{name}", slice(None)).view_as(whole))
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"].fill_(step) if torch.is_tensor(state["step"]) else step

    def backward_nothing(self) -> None:
        """A forward and a backward pass whose gradient is zero."""
        nothing = Packer(self.scorer.path.layout, 0).batch([Example("", (TokenSequence.of([0, 0], [0, 1]),))])
        self.backward(self.score(nothing).log_probs.sum() * 0)

    def _slots(self, parameter: Tensor) -> list[str]:
        """What there is to save of a parameter. ZeRO keeps state under flat tensors of its own, one for each group."""
        state = self.optimizer.state
        whole = isinstance(self.optimizer, TwoStage) and parameter in self.optimizer.rates
        alike = [state[parameter]] if parameter in state else [s for s in state.values() if (DIRECTION in s) == whole]
        return [WEIGHT, *sorted({slot for one in alike for slot in one} - _UNSAVED)]

    def _unsharded(self, parameter: Tensor) -> dict[str, Tensor]:
        return self.optimizer.unsharded[parameter] if isinstance(self.optimizer, TwoStage) else {}


def filler(model: nn.Module, ranks: Ranks) -> Callable[[Iterable[Tensor]], None]:
    """What puts some of the model's tensors on this rank's device, in place. A hollow model gets the first rank's."""
    return partial(_fill, ranks, any(ranks.gather(is_on_meta_device(model))))


def _fill(ranks: Ranks, from_first: bool, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        value = ranks.broadcast(tensor) if from_first else tensor.detach().to(ranks.device)
        # Either way a new tensor object: the collective may still hold `value`, which would forbid the swap.
        fresh = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value.detach()
        torch.utils.swap_tensors(tensor, fresh)


def require_fixed_route(model: nn.Module) -> None:
    """Sharded engines communicate module by module, so every rank must run the same modules."""
    for name, module in model.named_modules():
        if name.endswith("experts") and isinstance(module, nn.ModuleList | nn.ModuleDict):
            cause = "engine.type: this model has a module per expert, and ranks that route differently would hang."
            raise InputError(f"{cause}\n  Use the ddp engine, or deepspeed with zero_stage 1.")
