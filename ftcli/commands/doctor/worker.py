"""The process that runs checks: a name comes in on stdin, and a line of JSON goes out."""

import json
import os
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

from ftcli.commands.doctor.checks import CHECKS, FailedError, SkippedError
from ftcli.errors import FtcliError, first_line


def main(folder: Path) -> None:
    """Runs each check that is asked for, with `folder` as its scratch space."""
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # libraries print, too
    for line in sys.stdin:
        answer = _answer(line.strip(), folder)
        print(json.dumps(answer | {"healthy": _is_healthy()}), file=answers, flush=True)


def _is_healthy() -> bool:
    """After some faults in a kernel, every later call to CUDA in the same process fails."""
    try:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _answer(name: str, folder: Path) -> dict[str, Any]:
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


if __name__ == "__main__":
    main(Path(sys.argv[1]))
