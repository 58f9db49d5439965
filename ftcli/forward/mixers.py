"""The prefix tree on recurrent and convolutional layers, such as Mamba's and Gated DeltaNet's.

Such a token mixer knows only rows. So the tree's hidden states are gathered into rows as branches.py plans, the stock
module runs on those with whatever kernels it has, and its results are put back in the tree's order. The linear layers
inside it still see each distinct token once.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from ftcli.data.branches import Call
from ftcli.data.packing import Indices
from ftcli.forward.attention.dispatch import UnsupportedError
from ftcli.forward.shared_rows import Repeats, SharedRows
from ftcli.forward.transfer import on_device
from ftcli.model.structure import text_modules

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
# By a word in the names of a model's own functions: the module that has their kernels, and its package.
_KERNELS = {
    "causal_conv1d": ("causal_conv1d", "causal-conv1d"),
    "delta_": ("fla", "flash-linear-attention"),
    "mamba_inner": ("mamba_ssm", "mamba-ssm"),
    "mamba2_": ("mamba_ssm", "mamba-ssm"),
}


def token_mixers(model: Any) -> list[nn.Module]:
    """The modules that have a convolution over tokens, which recurrent layers begin with too."""
    modules = text_modules(model).values()
    return [module for module in modules if any(isinstance(child, nn.Conv1d) for child in module.children())]


def missing_kernels(mixers: Sequence[nn.Module]) -> list[str]:
    """The packages that transformers would use for these mixers on a GPU, and that are not installed."""
    names = {name for mixer in mixers for name in vars(sys.modules[type(mixer).__module__])}
    wanted = {package for name in names for word, package in _KERNELS.items() if word in name}
    return sorted(package for module, package in wanted if find_spec(module) is None)


class State(LinearAttentionLayer):
    """What a mixer remembers of each row: its convolution's last inputs, and its recurrent state."""

    def __init__(self, number_of_states: int, device: torch.device) -> None:
        super().__init__(number_of_states)
        self.cumulative_length_linear = torch.zeros((), dtype=torch.int64, device=device)  # moving it there would wait

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Any:
        """transformers would overwrite the old state, which the backward pass still needs."""
        self.recurrent_states[state_idx] = recurrent_states
        self.is_recurrent_states_initialized[state_idx] = True
        return recurrent_states

    @property
    def bytes_per_row(self) -> int:
        tensors = (*self.conv_states.values(), *self.recurrent_states.values())
        return sum(tensor[0].nbytes for tensor in tensors if tensor is not None)

    def rows(self, index: Tensor, *others: "State") -> "State":
        """A new state with these rows, counted through this state and then the others."""
        new = copy.copy(self)
        vars(new).update({name: copy.copy(value) for name, value in vars(self).items() if isinstance(value, dict)})
        vars(new).update({name: value.clone() for name, value in vars(self).items() if isinstance(value, Tensor)})
        for name in ("conv_states", "recurrent_states"):
            for key, tensor in getattr(self, name).items():
                if tensor is not None:
                    whole = torch.cat([tensor, *(getattr(other, name)[key] for other in others)]) if others else tensor
                    getattr(new, name)[key] = whole.index_select(0, index)
        return new


class _CallOnDevice(NamedTuple):
    call: Call
    tokens: Tensor
    repeats: Repeats | None


class Branches:
    """A tree's planned calls, on the device. All the mixers of a forward pass share it."""

    def __init__(self, calls: Sequence[Call], device: torch.device) -> None:
        self.calls = [
            _CallOnDevice(call, on_device(call.tokens.ravel(), device), Repeats.among(call.tokens, device))
            for call in calls
        ]
        _, first_places = np.unique(np.concatenate([call.tokens.ravel() for call in calls]), return_index=True)
        self.first_places = on_device(first_places, device)  # each token's, among all the calls' places
        self.path_order = np.argsort([path for call in calls for path in call.paths])


@dataclass
class Memory:
    """Each mixer's state while sampling, with a row for each sample."""

    prompt_of_row: Sequence[int]
    states: dict[nn.Module, State] = field(default_factory=dict)

    def keep(self, order: Indices, device: torch.device) -> None:
        """Drops the other rows."""
        self.prompt_of_row = [self.prompt_of_row[row] for row in order]
        rows = on_device(order, device)
        for mixer, state in self.states.items():
            self.states[mixer] = state.rows(rows)


class Mixers:
    """Stands between a model and its token mixers, to run them on a tree or for one step of sampling."""

    def __init__(self, model: Any, config: Any, shared: SharedRows) -> None:
        self.modules = token_mixers(model)
        self._shared = shared
        self._states_each = getattr(config, "number_of_conv_states", 1)
        # What the pass in hand needs. It stays until the next, since checkpointed layers run again for the gradient.
        self.branches: Branches | None = None
        self.memory: Memory | None = None

    def switch(self, to_tree: bool) -> None:
        """Puts our forward pass around each mixer's own, or takes it away."""
        for mixer in self.modules:
            if to_tree:
                mixer.forward = partial(self._forward, mixer, _cache_argument(mixer))
            else:
                vars(mixer).pop("forward", None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, mixer: nn.Module, cache_argument: str | None, *inputs: Any, **named: Any) -> Any:
        named = {name: value for name, value in named.items() if not name.startswith("ftcli_")}

        def run(as_rows: Callable[[Tensor], Tensor], tokens: int, state: State | None) -> Any:
            given = _mapped(named, as_rows, tokens)
            if state is not None:
                if cache_argument is None:
                    raise UnsupportedError("its token mixer has no state to hand on")
                given[cache_argument] = Cache([state] * (getattr(mixer, "layer_idx", 0) + 1))
            return type(mixer).forward(mixer, *_mapped(inputs, as_rows, tokens), **given)

        if self.branches is not None:
            return self._on_tree(mixer, run, self.branches)
        assert self.memory is not None
        rows = _hidden(inputs or tuple(named.values())).shape[1]
        result = run(lambda x: x.transpose(0, 1), rows, self.memory.states[mixer])  # [1, rows, width] as one token each
        return _with_hidden(result, _hidden(result).transpose(0, 1))

    def _on_tree(self, mixer: nn.Module, run: Callable[..., Any], branches: Branches) -> Any:
        states: list[Any] = []
        outputs = []
        for call, tokens, repeats in branches.calls:
            state = None
            if call.after is not None:
                state = states[call.after].rows(tokens.new_zeros(len(call.tokens)))
            elif self.memory is not None or not call.paths:
                state = State(self._states_each, tokens.device)
            self._shared.repeats = repeats
            try:
                result = run(partial(_gathered, tokens, call.tokens.shape), len(branches.first_places), state)
            finally:
                self._shared.repeats = None
            if _hidden(result).shape[:2] != call.tokens.shape:
                raise UnsupportedError("its token mixer does not take rows of tokens")
            states.append(state)
            outputs.append(_hidden(result).flatten(0, 1))
        if self.memory is not None:
            first, *others = (state for state, one in zip(states, branches.calls, strict=True) if one.call.paths)
            rows = on_device(branches.path_order[self.memory.prompt_of_row], tokens.device)
            self.memory.states[mixer] = first.rows(rows, *others)
        return _with_hidden(result, torch.cat(outputs).index_select(0, branches.first_places)[None])


def _cache_argument(mixer: nn.Module) -> str | None:
    parameters = inspect.signature(type(mixer).forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in parameters), None)


def _gathered(tokens: Tensor, shape: tuple[int, ...], values: Tensor) -> Tensor:
    return values[0].index_select(0, tokens).view(*shape, *values.shape[2:])


def _mapped(value: Any, as_rows: Callable[[Tensor], Tensor], tokens: int) -> Any:
    """A mixer's arguments, with each tensor that is [1, tokens, ...] as rows. Attention's empty mask is left out."""
    if isinstance(value, dict):
        return {name: _mapped(item, as_rows, tokens) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_mapped(item, as_rows, tokens) for item in value)
    if not isinstance(value, Tensor):
        return value
    return as_rows(value) if value.shape[:2] == (1, tokens) else value if value.numel() else None


def _hidden(values: Any) -> Tensor:
    """Hidden states come alone, or first."""
    hidden: Tensor = values[0] if isinstance(values, tuple) else values
    return hidden


def _with_hidden(result: Any, hidden: Tensor) -> Any:
    return (hidden, *result[1:]) if isinstance(result, tuple) else hidden
