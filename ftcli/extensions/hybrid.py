"""The prefix tree on token mixers: recurrent and convolutional layers, such as Mamba's and Gated DeltaNet's.

A token mixer knows only rows. So the tree's hidden states are gathered into rows as data/branches.py plans, the stock
module runs on those rows with whatever kernels it has, and its results are put back in the tree's order. The linear
layers inside it still see each distinct token once.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from ftcli.data.branches import CALL_COST, Call, leaves, path_to, plan_calls
from ftcli.forward.attention.dispatch import UnsupportedError, window_marker
from ftcli.forward.context import ForwardContext, RecurrentStates
from ftcli.forward.extension import Extension
from ftcli.forward.probe import Probe
from ftcli.forward.token_dedup import Repeats, TokenDedup
from ftcli.forward.transfer import on_device
from ftcli.forward.verify import Optimization
from ftcli.model.patching import replace_forward
from ftcli.model.structure import token_mixers

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
_PROBE_CALL_COST = 3  # so low that the self-check's short sequences have trunks
_TRUNKS = Optimization(
    "mixer_trunks",
    "A token mixer computes a long shared prefix once, and hands its state on to the branches.",
    requires=("prefix_tree",),
)


def _check_without_mask(probe: Probe) -> str:
    has_window = any(kind.window for kind in probe.scorer.optimizations.attention_kinds)
    return "its layers learn their windows from the mask" if has_window else probe.fault()


_NO_MASK = Optimization(
    "no_mask",
    "A hybrid is given an empty mask, since transformers would wait for the GPU to look for padding in a real one.",
    check=_check_without_mask,
    requires=("prefix_tree",),
    blocker=lambda run: None if run.is_on_cuda else "only a GPU is waited for",
)


class MixerState(LinearAttentionLayer):
    """What a mixer remembers of each row: its convolution's last inputs, and its recurrent state."""

    def __init__(self, number_of_states: int, device: torch.device) -> None:
        super().__init__(number_of_states)
        self.cumulative_length_linear = torch.zeros((), dtype=torch.int64, device=device)  # moving it there would wait

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Any:
        """Replaces the state, since a backward pass still needs the old tensor. A GPU that samples overwrites it."""
        old = self.recurrent_states[state_idx]
        if old is not None and old.is_cuda and not torch.is_grad_enabled():  # a CUDA graph reads the same memory again
            return old.copy_(recurrent_states)
        self.recurrent_states[state_idx] = recurrent_states
        self.is_recurrent_states_initialized[state_idx] = True
        return recurrent_states

    @property
    def bytes_per_row(self) -> int:
        tensors = (*self.conv_states.values(), *self.recurrent_states.values())
        return sum(tensor[0].nbytes for tensor in tensors if tensor is not None)

    def select_rows(self, index: Tensor, *others: "MixerState") -> "MixerState":
        """Returns a new state with these rows, which are counted through this state and then through the others."""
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


class _Branches:
    """A tree's planned calls, on the device. All the mixers of a forward pass share it."""

    def __init__(self, calls: Sequence[Call], device: torch.device) -> None:
        self.calls = [
            _CallOnDevice(call, on_device(call.tokens.ravel(), device), Repeats.among(call.tokens, device))
            for call in calls
        ]
        _, first_places = np.unique(np.concatenate([call.tokens.ravel() for call in calls]), return_index=True)
        self.first_places = on_device(first_places, device)  # each token's, among all the calls' places
        self.path_order = np.argsort([path for call in calls for path in call.paths])


class Hybrid(Extension):
    """Stands between a model and its token mixers, to run them on a prefix tree or for one step of decoding."""

    blocks = {  # noqa: RUF012
        "prefix_cache": "a token mixer's state is not among what is kept",
        "kv_reuse": "a token mixer's state cannot be paused",
    }

    def attach(self, model: Any, device: torch.device) -> None:
        """Wraps the forward pass of each token mixer."""
        self._states_per_mixer = getattr(model.config.get_text_config(decoder=True), "number_of_conv_states", 1)
        # These two stay until the next pass, since checkpointed layers run again in the backward pass.
        self._branches: _Branches | None = None
        self._states: RecurrentStates | None = None
        self._dedup = TokenDedup()
        self._dedup.attach(token_mixers(model))
        for mixer in token_mixers(model):
            parameters = inspect.signature(type(mixer).forward).parameters
            cache_argument = next((name for name in _CACHE_ARGUMENTS if name in parameters), None)
            replace_forward(mixer, partial(self._forward, mixer, cache_argument))

    def optimizations(self) -> Sequence[Optimization]:
        return [_TRUNKS, _NO_MASK]

    def before_forward(self, context: ForwardContext) -> None:
        """Plans the calls of the token mixers, if the batch is a prefix tree."""
        batch = context.batch
        self._states = context.recurrent_states
        self._branches = None
        is_ours = context.attention is not None or self._states is not None
        if is_ours and _NO_MASK.name in context.optimizations:
            context.model_kwargs["attention_mask"] = window_marker(None)
        if batch is None or batch.ends is None or batch.lasts is None:
            return
        # Sampling needs the state at the end of every prompt, so no row may be padded, or lie inside another.
        is_sampling = self._states is not None
        paths = [path_to(last, batch.ends) for last in (batch.lasts if is_sampling else leaves(batch.ends))]
        cost = CALL_COST[context.device.type] if context.optimizations.is_verified else _PROBE_CALL_COST
        calls = plan_calls(paths, cost, trunks=_TRUNKS.name in context.optimizations, padding=not is_sampling)
        self._branches = _Branches(calls, context.device)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, mixer: nn.Module, cache_argument: str | None, *args: Any, **kwargs: Any) -> Any:
        kwargs = {name: value for name, value in kwargs.items() if not name.startswith("ftcli_")}

        def run(as_rows: Callable[[Tensor], Tensor], tokens: int, state: MixerState | None) -> Any:
            row_kwargs = _arguments_as_rows(kwargs, as_rows, tokens)
            if state is not None:
                if cache_argument is None:
                    raise UnsupportedError("its token mixer has no state to hand on")
                row_kwargs[cache_argument] = Cache([state] * (getattr(mixer, "layer_idx", 0) + 1))
            return type(mixer).forward(mixer, *_arguments_as_rows(args, as_rows, tokens), **row_kwargs)

        if self._branches is not None:
            return self._run_on_tree(mixer, run, self._branches)
        if self._states is None:  # the batch is in rows already
            return type(mixer).forward(mixer, *args, **kwargs)
        # A step of decoding comes as [1, rows, width], and the mixer takes it as one token in each row.
        rows = _hidden(args or tuple(kwargs.values())).shape[1]
        result = run(lambda x: x.transpose(0, 1), rows, self._states.by_layer[mixer])
        return _with_hidden(result, _hidden(result).transpose(0, 1))

    def _run_on_tree(self, mixer: nn.Module, run: Callable[..., Any], branches: _Branches) -> Any:
        states: list[Any] = []  # after each call
        outputs = []
        for call, tokens, repeats in branches.calls:
            state = None
            if call.after is not None:  # every row starts from the trunk's one row
                state = states[call.after].select_rows(tokens.new_zeros(len(call.tokens)))
            elif self._states is not None or not call.paths:
                state = MixerState(self._states_per_mixer, tokens.device)
            self._dedup.repeats = repeats
            try:
                result = run(partial(_gather_rows, tokens, call.tokens.shape), len(branches.first_places), state)
            finally:
                self._dedup.repeats = None
            if _hidden(result).shape[:2] != call.tokens.shape:
                raise UnsupportedError("its token mixer does not take rows of tokens")
            states.append(state)
            outputs.append(_hidden(result).flatten(0, 1))
        if self._states is not None:  # each sample starts from the state at the end of its prompt
            first, *others = (state for state, (call, *_) in zip(states, branches.calls, strict=True) if call.paths)
            rows = on_device(branches.path_order[self._states.prompt_of_row], tokens.device)
            self._states.by_layer[mixer] = first.select_rows(rows, *others)
        return _with_hidden(result, torch.cat(outputs).index_select(0, branches.first_places)[None])


def _gather_rows(tokens: Tensor, shape: tuple[int, ...], values: Tensor) -> Tensor:
    return values[0].index_select(0, tokens).view(*shape, *values.shape[2:])


def _arguments_as_rows(value: Any, as_rows: Callable[[Tensor], Tensor], tokens: int) -> Any:
    """Returns a mixer's arguments with each tensor of [1, tokens, ...] as rows. Attention's empty mask becomes None."""
    if isinstance(value, dict):
        return {name: _arguments_as_rows(item, as_rows, tokens) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_arguments_as_rows(item, as_rows, tokens) for item in value)
    if not isinstance(value, Tensor):
        return value
    if value.shape[:2] == (1, tokens):
        return as_rows(value)
    return value if value.numel() else None


def _hidden(values: Any) -> Tensor:
    """Returns the hidden states among a mixer's arguments or results. They come alone, or first."""
    hidden: Tensor = values[0] if isinstance(values, tuple) else values
    return hidden


def _with_hidden(result: Any, hidden: Tensor) -> Any:
    return (hidden, *result[1:]) if isinstance(result, tuple) else hidden
