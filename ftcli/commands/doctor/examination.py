"""Runs the checks in a worker process, and starts another if one crashes or hangs."""

import getpass
import json
import os
import platform
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftcli.commands.doctor.checks import CHECKS
from ftcli.errors import InputError, closest
from ftcli.recipe.machine import nvidia_gpus
from ftcli.recipe.schema import Recipe
from ftcli.results import CheckResult, Diagnosis, Installed
from ftcli.version import __version__, installed_version

TIMEOUT = 180  # seconds for one check
_TIMES_AS_LONG_TO_COMPILE = 3
_SECRET_NAMES = re.compile("TOKEN|SECRET|PASSWORD|KEY|PROXY", re.IGNORECASE)
_LIBRARIES = ("torch", "triton", "transformers", "tokenizers", "peft", "accelerate", "safetensors", "pydantic")
_EXTRAS = {"bitsandbytes": "bitsandbytes", "deepspeed": "deepspeed", "math": "math-verify"}


def examine(recipe: Recipe | None, only: Sequence[str], each: Callable[[CheckResult], None]) -> Diagnosis:
    """`each` gets every result as it comes."""
    for name in (name for name in only if name not in CHECKS):
        fix = f"Did you mean {near}?" if (near := closest(name, CHECKS)) else f"They are {', '.join(CHECKS)}."
        raise InputError(f"--only: {name} is not a check.\n  {fix}")
    results: list[CheckResult] = []
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="ftcli-doctor-") as folder, _Worker(Path(folder), recipe) as worker:
        for name in (name for name in CHECKS if name in only or not only):
            answer = worker.run(name)
            detail = _anonymous(answer["detail"], folder)
            if answer["status"] == "failed" and "\n" not in detail:  # ftcli's own errors bring their fix
                detail += f"\n  {CHECKS[name].fix}"
            results.append({"name": name, "status": answer["status"], "detail": detail})
            figures |= answer.get("figures", {})
            each(results[-1])
    return {
        "passed": all(result["status"] != "failed" for result in results),
        **installed(),
        "device": figures.get("device"),
        "free_bytes": figures.get("free_bytes"),
        "checks": results,
        "speed": {tool: figures[tool] for tool in ("ftcli", "plain") if tool in figures},
    }


class _Worker:
    """Checks share a process while it is healthy, since importing torch takes longer than most of them."""

    def __init__(self, folder: Path, recipe: Recipe | None) -> None:
        self._folder = folder
        self._process: subprocess.Popen[str] | None = None
        self._environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # it starts ranks of its own
            self._environment.pop(name, None)
        if recipe:
            (folder / "recipe.json").write_text(recipe.model_dump_json(), encoding="utf-8")
        if not recipe or os.path.isabs(recipe.base_model.name):  # else its config may have to be fetched
            self._environment["HF_HUB_OFFLINE"] = "1"

    def __enter__(self) -> "_Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def run(self, name: str) -> dict[str, Any]:
        if CHECKS[name].own_process:
            self._end()
        process = self._process = self._process or self._start()
        assert process.stdin is not None and process.stdout is not None
        with suppress(BrokenPipeError):  # it has died, which is reported below
            os.write(process.stdin.fileno(), f"{name}\n".encode())
        timeout = TIMEOUT * (_TIMES_AS_LONG_TO_COMPILE if CHECKS[name].may_compile else 1)
        if not select.select([process.stdout], [], [], timeout)[0]:
            answer = {"status": "failed", "detail": f"It did not end within {timeout} seconds."}
        elif line := process.stdout.readline():
            answer = json.loads(line)
        else:
            answer = {"status": "failed", "detail": self._cause_of_death(process.wait())}
        if not answer.get("healthy"):
            self._end()
        return answer

    def _start(self) -> "subprocess.Popen[str]":
        command = [sys.executable, "-P", "-m", "ftcli.commands.doctor.worker", str(self._folder)]
        with (self._folder / "log").open("wb") as log:
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            return subprocess.Popen(command, env=self._environment, text=True, process_group=0, **streams)

    def _end(self) -> None:
        """With any processes that it has started."""
        if self._process:
            with self._process, suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process = None

    def _cause_of_death(self, status: int) -> str:
        how = signal.Signals(-status).name if status < 0 else f"status {status}"
        said = (self._folder / "log").read_text(encoding="utf-8", errors="replace").strip().splitlines()
        return f"It crashed with {how}." + (f" Its last words: {said[-1][:300]}" if said else "")


def _anonymous(text: str, scratch: str) -> str:
    """Fit for a bug report: another library's message may hold a path, a name or a token."""
    secrets = {value: "<secret>" for name, value in os.environ.items() if _SECRET_NAMES.search(name) and value[7:]}
    places = {scratch: "<scratch>", os.path.expanduser("~"): "~"}
    for private, public in (secrets | places).items():
        text = text.replace(private, public) if len(private) > 1 else text
    names = {socket.gethostname(): "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for private, public in names.items():
        text = re.sub(rf"(?<![^\W_]){re.escape(private)}(?![^\W_])", public, text)
    return text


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
