"""The interface that training uses for DDP, FSDP2 and DeepSpeed, and the work that they do alike.

An engine sums gradients over micro-batches and ranks. Its state goes in and out under the model's parameter names, as
whole tensors or as slices of flattened tensors. So any engine on any number of ranks can resume any other's checkpoint.

A parameter has several tensors, each named by a `slot`: "weight", and each entry of the optimizer's state for it.

Unless it says otherwise, every method is collective: all ranks must call it, in the same order.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import Packer
from ftcli.engines.ranks import Ranks, slice_of_elements
from ftcli.forward.scorer import Scorer
from ftcli.model.quantize_for import RoundedWeights
from ftcli.model.structure import checkpointable_blocks, is_on_meta_device
from ftcli.optim.two_stage import DIRECTION, WEIGHT, TwoStage
from ftcli.runs.checkpoints import Shard

_UNSAVED = {"step", DIRECTION, "qmap1", "qmap2"}  # the last two are bitsandbytes' constant tables
Read = Callable[[slice], Tensor]  # returns a slice of one flattened tensor


@dataclass(frozen=True)
class Setup:
    """The arguments that every engine is built from."""

    scorer: Scorer
    ranks: Ranks
    optimizer: Callable[[Scorer], torch.optim.Optimizer]
    max_grad_norm: float | None
    rounded: RoundedWeights | None = None  # for quantize_for


class Sharding(NamedTuple):
    """A way to gather a sharded model on every rank for a while, so that its passes need no other rank."""

    whole_bytes: int  # the memory that the gathered weights take
    gathered: Callable[[], AbstractContextManager[object]]  # within it, the Scorer is called directly


class Engine(ABC):
    """Holds the weights on the devices, sums their gradients, and applies the optimizer."""

    lockstep = True  # whether every rank must run the same number of forward and backward passes
    needs_gradients = True  # whether it cannot step without a backward pass
    can_queue_steps = False
    sharding: Sharding | None = None

    def __init__(self, setup: Setup) -> None:
        """Makes the optimizer. Subclasses call this once the model is placed, since sharding replaces parameters."""
        self.scorer = setup.scorer
        self.ranks = setup.ranks
        self.max_grad_norm = setup.max_grad_norm
        self.rounded = setup.rounded
        self.optimizer = setup.optimizer(setup.scorer)
        self.trained = {name: p for name, p in self.scorer.model.named_parameters() if p.requires_grad}
        self.before_update: Callable[[], None] = lambda: None  # waits for whatever still reads its `shards`

    def score(self, work: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls the Scorer, with whatever the engine must do around a forward pass."""
        return self.scorer(work, *args, **kwargs)

    def begin_passes(self) -> None:  # noqa: B027
        """Prepares for a step's forward and backward passes, or for another attempt at them."""

    def expect_last_pass(self) -> None:  # noqa: B027
        """Notes that the next backward pass is this rank's last in the step. Not every rank has to call it."""

    def end_passes(self) -> None:  # noqa: B027
        """Ends an attempt at a step's passes. Afterwards the gradient is the sum over all ranks."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Runs a backward pass, which adds to the step's gradient."""

    def step(self, learning_rate: float, loss_scale: float) -> float:
        """Unscales and clips the gradient, applies it if it is finite, clears it, and returns its unclipped norm."""
        with self._updating(learning_rate):
            norm = self._step(loss_scale)
            if math.isfinite(norm) and isinstance(self.optimizer, TwoStage):
                # Muon and Adafactor need each tensor whole, and the step above saw only shards.
                self.optimizer.finish(self, learning_rate)
        return norm

    def _updating(self, learning_rate: float) -> AbstractContextManager[None]:
        """Readies the optimizer, and returns the context within which it may change the weights."""
        self.before_update()
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["rate"]
        return self.rounded.updating() if self.rounded else nullcontext()

    def queue_step(self, learning_rate: float, losses: Tensor) -> Tensor:
        """Does what `step` does, where `can_queue_steps`, but returns the norm on the device and does not wait for it.

        From the first step whose `losses` or norm are not finite, no update is applied.
        """
        raise NotImplementedError

    @abstractmethod
    def _step(self, loss_scale: float) -> float:
        """Does the engine's share of `step`, and returns the gradient's norm."""

    @abstractmethod
    def read(self, tensor: Tensor, slot: str = WEIGHT) -> Tensor:
        """Returns one of the model's tensors, or an entry of the optimizer's state for it, whole on every rank."""

    @abstractmethod
    def write(self, parameter: Tensor, slot: str, value: Tensor) -> None:
        """Sets a parameter, or an entry of the optimizer's state for it. Every rank passes the whole value."""

    @contextmanager
    def outside_a_step(self) -> Iterator[None]:
        """Allows backward passes that are no part of a step, and so do not go through `backward`."""
        yield

    def add(self, parameter: Tensor, change: Tensor) -> None:
        """Adds `change` to a parameter. Every rank passes the whole change."""
        self.write(parameter, WEIGHT, self.read(parameter).to(change.device) + change)

    def weights(self, trained_only: bool) -> dict[str, Tensor]:
        """Gathers the model's state dict into the first rank's CPU memory. The other ranks get an empty dict.

        Tied weights stay tied.
        """
        state = self.scorer.model.state_dict(keep_vars=True)
        if trained_only:  # peft also saves the buffers of a module that trains whole
            state = {
                name: tensor for name, tensor in state.items() if tensor.requires_grad or ".modules_to_save." in name
            }
        return self._on_first_rank(state)

    def weights_by_layer(self) -> Iterator[dict[str, Tensor]]:
        """Yields the state dict as `weights` does, in pieces: what lies outside the layers, and then each layer."""
        model = self.scorer.model
        state = model.state_dict(keep_vars=True)
        prefixes = tuple(f"{name}." for name in checkpointable_blocks(model))
        yield self._on_first_rank({name: tensor for name, tensor in state.items() if not name.startswith(prefixes)})
        for prefix in prefixes:
            yield self._on_first_rank({name: tensor for name, tensor in state.items() if name.startswith(prefix)})

    def _on_first_rank(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        whole = {}
        for tensor in dict.fromkeys(state.values()):  # a tied tensor is read once
            value = self.read(tensor)  # every rank takes part in the gather, and only the first keeps the result
            if self.ranks.first:
                whole[tensor] = value.cpu()
        if not self.ranks.first:
            return {}
        return {name: whole[tensor] for name, tensor in state.items()}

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
        """Returns what this rank saves of a parameter's slot."""
        return self._shard_of(self.read(parameter, slot))

    def _shard_of(self, whole: Tensor) -> Shard:
        """Returns this rank's share of a tensor that every rank has whole, so that they divide the writing."""
        elements = slice_of_elements(whole.shape, self.ranks.rank, self.ranks.size)
        return Shard(whole.flatten()[elements], elements.start, whole.numel())

    def _load(self, parameter: Tensor, slot: str, read: Read) -> None:
        """Sets what this rank holds of a slot. It calls `read` exactly once, because that may be a broadcast."""
        self.write(parameter, slot, read(slice(None)))

    def restore(self, read: Callable[[str, slice], Tensor], step: int) -> None:
        """Sets the trained weights and the optimizer's state to those of a checkpoint of `step`.

        `read` returns a slice of a flattened tensor, by its key. Every rank asks for the same keys in the same order.
        """
        # Optimizers make their state at the first update, so take one that changes nothing.
        if self.needs_gradients:
            self.backward_nothing()
        self.step(learning_rate=0.0, loss_scale=1.0)
        if step:
            for name, parameter in self.trained.items():
                for slot in self._slots(parameter):
                    self._load(parameter, slot, partial(read, f"{slot}/{name}"))
                for slot, whole in self._unsharded(parameter).items():
                    whole.copy_(read(f"{slot}/{name}", slice(None)).view_as(whole))
        else:
            for name, parameter in self.trained.items():
                self._load(parameter, WEIGHT, partial(read, f"{WEIGHT}/{name}"))
            self._zero_optimizer_state()
        for state in self.optimizer.state.values():
            if torch.is_tensor(state.get("step")):
                state["step"].fill_(step)
            elif "step" in state:
                state["step"] = step

    def _zero_optimizer_state(self) -> None:
        """Gives the optimizer the state that it starts with, which a checkpoint of step 0 does not hold."""
        for state in (*self.optimizer.state.values(), *map(self._unsharded, self.trained.values())):
            for slot in state.keys() - _UNSAVED:
                state[slot].zero_()

    def backward_nothing(self) -> None:
        """Runs a forward and a backward pass whose gradient is zero."""
        packer = Packer.using(self.scorer.optimizations.names, budget=0)
        nothing = packer.batch([Example("", (TokenSequence.of([0, 0], [0, 1]),))])
        self.backward(self.score(nothing).log_probs.sum() * 0)

    def _slots(self, parameter: Tensor) -> list[str]:
        """Returns the names of the tensors that a checkpoint has for a parameter, apart from those of `_unsharded`."""
        state = self.optimizer.state
        if parameter in state:
            entries = [state[parameter]]
        else:
            # ZeRO keeps state under flat tensors, one for each group, so look at the groups of this parameter's kind.
            is_two_stage = isinstance(self.optimizer, TwoStage) and parameter in self.optimizer.group_of
            entries = [entry for entry in state.values() if (DIRECTION in entry) == is_two_stage]
        return [WEIGHT, *sorted({slot for entry in entries for slot in entry} - _UNSAVED)]

    def _unsharded(self, parameter: Tensor) -> dict[str, Tensor]:
        """Returns the optimizer's state for a parameter that every rank holds whole, on any engine."""
        if isinstance(self.optimizer, TwoStage):
            return self.optimizer.unsharded[parameter]
        return {}


def filler(model: nn.Module, ranks: Ranks) -> Callable[[Iterable[Tensor]], None]:
    """Returns a function that moves some of the model's tensors to this rank's device, in place.

    If any rank's model is on the meta device, and so has no values, the function broadcasts the first rank's.
    """
    return partial(_fill, ranks, any(ranks.gather(is_on_meta_device(model))))


def _fill(ranks: Ranks, from_first: bool, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        value = ranks.broadcast(tensor) if from_first else tensor.detach().to(ranks.device)
        # Swapping keeps tied weights tied. It needs a new tensor object, since the broadcast may still hold `value`.
        if isinstance(tensor, nn.Parameter):
            torch.utils.swap_tensors(tensor, nn.Parameter(value, tensor.requires_grad))
        else:
            torch.utils.swap_tensors(tensor, value.detach())
