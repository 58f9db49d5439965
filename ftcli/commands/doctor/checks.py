"""Lists the checks, and runs them inside a worker.

It imports a check only to run it, so a library that cannot be imported fails only the checks that need it.
"""

import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from ftcli.errors import FtcliError, first_line
from ftcli.worker import Host


class Check(NamedTuple):
    """Names a check's function, which takes a Sandbox, and returns what it saw or raises."""

    function: str  # module:name, within this package
    fix: str  # what to do if it fails
    arguments: tuple[str, ...] = ()
    own_process: bool = False  # it measures the process's peak memory
    may_compile: bool = False  # and so gets more time


class FailedError(Exception):
    """The check ran, and the result is wrong."""


class SkippedError(Exception):
    """The check does not apply here. The message says why."""


def require(holds: object, otherwise: str) -> None:
    """Fails the check with these words, unless the condition holds."""
    if not holds:
        raise FailedError(otherwise)


_REINSTALL = "Reinstall torch, and check the driver and the device."
_REPORT = "If the checks above passed, report it with the output of `ftcli doctor --json`."
_NEEDS = "It needs Triton, a C compiler and Python's headers."
_BITSANDBYTES = "Reinstall bitsandbytes; `python -m bitsandbytes` says what it lacks."
_PEERS = "NCCL_DEBUG=INFO shows why. Try NCCL_P2P_DISABLE=1, or in a container --ipc=host; or use one process."
_LEFT_OFF = "Training turns it off automatically, and is slower without it."
_GPU_PATHS = {  # each check's optimization, and its fix
    "flash_attention": ("flash2", f"{_LEFT_OFF} {_REINSTALL}"),
    "flash_attention_3": ("flash3", f"{_LEFT_OFF} Build it again for this torch."),
    "flash_attention_4": ("flash4", f"{_LEFT_OFF} Install it again."),
    "cudnn_attention": ("cudnn", f"{_LEFT_OFF} {_REINSTALL}"),
    "liger": ("liger", f"{_LEFT_OFF} {_NEEDS}"),
    "training_graphs": ("training_graphs", f"{_LEFT_OFF} {_REPORT}"),
}

CHECKS = {
    "device": Check("machine:device", _REINSTALL),
    "disk": Check("machine:disk", "Free some space, or point FTCLI_CACHE, HF_HOME or TMPDIR at another disk."),
    "fp32": Check("runs:precision", _REINSTALL, ("fp32",)),
    "bf16": Check("runs:precision", "Set trainer.precision to fp32 or fp16.", ("bf16",)),
    "fp16": Check("runs:precision", "Set trainer.precision to bf16 or fp32.", ("fp16",)),
    "fp8": Check("runs:fp8", "Set trainer.precision to bf16.", may_compile=True),
    "tree_attention": Check("kernels:tree_attention", _REINSTALL),
    "flex_attention": Check("kernels:flex_attention", f"{_NEEDS} Or set engine.attention to sdpa.", may_compile=True),
    **{
        name: Check("kernels:gpu_path", fix, (optimization,), may_compile=True)
        for name, (optimization, fix) in _GPU_PATHS.items()
    },
    "shared_prefix": Check("kernels:shared_prefix", _REPORT),
    "compiled_layers": Check("kernels:compiled_layers", f"{_NEEDS} Or set engine.compile to false.", may_compile=True),
    "cuda_graphs": Check("kernels:cuda_graphs", _REPORT),
    "sampler": Check("kernels:sampler", _REPORT),
    **{name: Check("runs:trainer", _REPORT, (name,)) for name in ("sft", "dpo", "kto", "reward", "gkd", "grpo")},
    **{
        f"vllm_{name}": Check("runs:vllm", "Set trainer.sampling.engine to ftcli.", (name,), may_compile=True)
        for name in ("lora", "full")
    },
    "muon_clip": Check("runs:muon_clip", "Set optimizer.type to adamw."),
    "qlora": Check("quantised:qlora", _BITSANDBYTES),
    **{
        f"packed_{kind}": Check("quantised:packed", "Set base_model.unpack to true.", (kind,))
        for kind in ("fp8", "mxfp4", "int4")
    },
    "compact": Check("quantised:compact", _BITSANDBYTES),
    "quantize_for": Check("quantised:quantize_for", "Remove trainer.quantize_for."),
    "save_and_resume": Check("runs:save_and_resume", _REPORT),
    "export": Check("runs:export", _REPORT),
    "collectives": Check("collectives:check", _PEERS),
    "fsdp": Check("runs:engine", "Use the ddp engine.", ("fsdp",)),
    "deepspeed": Check("runs:engine", "Use the fsdp engine; `ds_report` says what DeepSpeed lacks.", ("deepspeed",)),
    "speed": Check("speed:with_ftcli", _REPORT, own_process=True, may_compile=True),
    "plain_speed": Check("speed:with_plain_loop", "Reinstall transformers and peft.", own_process=True),
}


class CheckHost(Host):
    """Runs the checks, inside a worker."""

    def run(self, name: str, folder: Path) -> dict[str, Any]:
        """Runs a check with `folder` as its scratch space. Returns its status and detail, and figures if it passed."""
        module, _, function = CHECKS[name].function.partition(":")
        try:
            from ftcli.commands.doctor.sandbox import Sandbox

            sandbox = Sandbox(folder, name)
            detail = getattr(import_module(f"{__package__}.{module}"), function)(sandbox, *CHECKS[name].arguments)
        except SkippedError as reason:
            return {"status": "skipped", "detail": str(reason)}
        except (FailedError, FtcliError) as error:
            return {"status": "failed", "detail": str(error)}
        except Exception as error:  # a broken installation may fail in any way
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(place.filename).name}:{place.lineno}"
            return {"status": "failed", "detail": f"{type(error).__name__} at {where}: {first_line(error)}"}
        return {"status": "passed", "detail": detail, "figures": sandbox.figures}

    def require_working_device(self) -> None:
        """Raises if a fault in a kernel has made every later call to CUDA in this process fail."""
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
