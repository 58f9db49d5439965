"""Finds out what `init` needs to know about a model, which may not be reachable."""

import re
from contextlib import suppress
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from ftcli.errors import InputError


def open_config(name: str) -> Any:
    """Returns the model's transformers config, or None if it cannot be opened, which `train` will explain."""
    from transformers import AutoConfig

    with suppress(OSError, ValueError):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    return None


def require_trainable(place: str, name: str, revision: str | None = None) -> None:
    """Raises for weights that are stored as AWQ, GPTQ or the like. Without its config, a model goes by its name."""
    from transformers import PreTrainedConfig

    from ftcli.model.quantised import CAN_DEQUANTISE, stored_as

    settings: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        settings = PreTrainedConfig.get_config_dict(name, revision=revision)[0]  # this runs no code of the model's
    if settings:
        stored = stored_as(SimpleNamespace(**settings))
    else:
        named = re.search(r"(?<![a-z])(awq|gptq|aqlm)(?![a-z])", f"{PurePath(name).name} {revision}".lower())
        stored = named[0] if named else None
    if stored and stored not in CAN_DEQUANTISE:
        cause = f"{place}: {name} is quantised as {stored.upper()}, which ftcli cannot train."
        raise InputError(
            f"{cause}\n  Give the unquantised model with --base-model; "
            "base_model.quantization: nf4 can then load it in 4 bits."
        )
