"""Runs the checks in a worker process, and starts another if one crashes or hangs."""

import getpass
import os
import platform
import re
import signal
import socket
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ftcli.commands.doctor.checks import CHECKS, CheckHost
from ftcli.errors import InputError, did_you_mean
from ftcli.recipe.machine import nvidia_gpus
from ftcli.recipe.schema import Recipe
from ftcli.results import CheckResult, Diagnosis, Installed
from ftcli.version import __version__, installed_version
from ftcli.worker import Crashed, Raised, Timeout, Worker, WorkerError

TIMEOUT = 180  # seconds for one check
_TIMES_AS_LONG_TO_COMPILE = 3
_SECRET_NAMES = re.compile("TOKEN|SECRET|PASSWORD|KEY|PROXY", re.IGNORECASE)
_SHORTEST_SECRET = 8  # characters; masking a value such as 1 or true would garble the text
_LIBRARIES = ("torch", "triton", "transformers", "tokenizers", "peft", "accelerate", "safetensors", "pydantic")
_EXTRAS = {
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
    "deepspeed": "deepspeed",
    "math": "math-verify",
}


def examine(recipe: Recipe | None, only: Sequence[str], each: Callable[[CheckResult], None]) -> Diagnosis:
    """Runs the checks named in `only`, or all of them, and returns the report. `each` gets every result as it comes."""
    for name in only:
        if name not in CHECKS:
            fix = did_you_mean(name, CHECKS) or f"They are {', '.join(CHECKS)}."
            raise InputError(f"--only: {name} is not a check.\n  {fix}")
    results: list[CheckResult] = []
    figures: dict[str, Any] = {}
    with (
        tempfile.TemporaryDirectory(prefix="ftcli-doctor-") as folder,
        closing(_Runner(Path(folder), recipe)) as runner,
    ):
        for name in CHECKS:
            if only and name not in only:
                continue
            answer = runner.run(name)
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


class _Runner:
    """Runs checks in a worker. They share it while it is healthy, since importing torch takes longer than most."""

    def __init__(self, folder: Path, recipe: Recipe | None) -> None:
        self._folder = folder
        self._worker: Worker | None = None
        self._environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # it starts ranks of its own
            self._environment.pop(name, None)
        if recipe:
            (folder / "recipe.json").write_text(recipe.model_dump_json(), encoding="utf-8")
        if not recipe or os.path.isabs(recipe.base_model.name):  # else its config may have to be fetched
            self._environment["HF_HUB_OFFLINE"] = "1"

    def run(self, name: str) -> dict[str, Any]:
        """Returns a check's status, detail and figures. A check that crashes or hangs has failed."""
        if CHECKS[name].own_process:
            self.close()
        if not self._worker:
            with (self._folder / "log").open("wb") as log:
                self._worker = Worker.start(CheckHost, self._environment, log)
        timeout = TIMEOUT
        if CHECKS[name].may_compile:
            timeout *= _TIMES_AS_LONG_TO_COMPILE
        try:
            answer: dict[str, Any] = self._worker.call("run", name, self._folder, timeout=timeout)
        except Timeout:
            answer = {"status": "failed", "detail": f"It did not end within {timeout} seconds."}
        except (Crashed, Raised) as error:
            answer = {"status": "failed", "detail": self._cause_of_death(error)}
        try:
            self._worker.call("require_working_device", timeout=timeout)
        except WorkerError:  # also if the worker has ended
            self.close()
        return answer

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def _cause_of_death(self, error: WorkerError) -> str:
        """Says how the worker ended, and quotes the last line that it printed."""
        cause = f"It {error}."  # a library has called sys.exit
        if isinstance(error, Crashed) and error.status is not None:
            how = signal.Signals(-error.status).name if error.status < 0 else f"status {error.status}"
            cause = f"It crashed with {how}."
        lines = (self._folder / "log").read_text(encoding="utf-8", errors="replace").strip().splitlines()
        if lines:
            cause += f" Its last words: {lines[-1][:300]}"
        return cause


def _anonymous(text: str, scratch: str) -> str:
    """Masks the secrets, paths, user name and host name in a text, so that it can go in a bug report."""
    secrets = {}
    for name, value in os.environ.items():
        if _SECRET_NAMES.search(name) and len(value) >= _SHORTEST_SECRET:
            secrets[value] = "<secret>"
    places = {scratch: "<scratch>", os.path.expanduser("~"): "~"}
    for private, public in (secrets | places).items():
        if len(private) > 1:  # a home may be /
            text = text.replace(private, public)
    names = {socket.gethostname(): "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for private, public in names.items():  # only as whole words
        text = re.sub(rf"(?<![^\W_]){re.escape(private)}(?![^\W_])", public, text)
    return text


def installed() -> Installed:
    """Returns the operating system, the GPU driver, and the versions of ftcli, its libraries and its extras."""
    gpus = nvidia_gpus()
    versions = {"ftcli": __version__, "python": platform.python_version()}
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "driver": gpus.driver if gpus else None,
        "versions": versions | {name: installed_version(name) for name in _LIBRARIES},
        "extras": {extra: installed_version(package) for extra, package in _EXTRAS.items()},
    }
