"""What is installed, read without importing it."""

import platform

from ftcli.recipe.machine import nvidia_gpus
from ftcli.results import Installed
from ftcli.version import __version__, installed_version

_LIBRARIES = ("torch", "triton", "transformers", "tokenizers", "peft", "accelerate", "safetensors", "pydantic")
_EXTRAS = {"bitsandbytes": "bitsandbytes", "deepspeed": "deepspeed", "math": "math-verify"}


def installed() -> Installed:
    """The system, the driver, and the versions of the libraries and extras."""
    gpus = nvidia_gpus()
    own = {"ftcli": __version__, "python": platform.python_version()}
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "driver": gpus.driver if gpus else None,
        "versions": own | {name: installed_version(name) for name in _LIBRARIES},
        "extras": {extra: installed_version(package) for extra, package in _EXTRAS.items()},
    }
