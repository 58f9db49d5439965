"""Replaces a module's forward pass in a way that lets all the layers of a model share their compiled code.

torch.compile tells a `functools.partial` in `module.forward` by its identity, and so would compile every layer again.
It looks into a partial that is any other attribute. So the replacement is such an attribute, behind one shared method.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

Forward = Callable[..., Any]
_ATTRIBUTES = ("forward", "ftcli_forward")


def replace_forward(module: nn.Module, forward: Forward) -> Callable[[], None]:
    """Has calls of the module go to `forward`, which does not get the module as an argument. Returns what undoes it."""
    attributes = vars(module)
    earlier = {name: attributes[name] for name in _ATTRIBUTES if name in attributes}
    attributes.update(forward=MethodType(_call_replacement, module), ftcli_forward=forward)

    def undo() -> None:
        for name in _ATTRIBUTES:
            del attributes[name]
        attributes.update(earlier)

    return undo


def forward_of(module: nn.Module) -> Forward:
    """Returns the module's present forward pass, for a replacement to call."""
    is_replaced = getattr(module.forward, "__func__", None) is _call_replacement
    forward: Forward = vars(module)["ftcli_forward"] if is_replaced else module.forward
    return forward


def _call_replacement(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.ftcli_forward(*args, **kwargs)
