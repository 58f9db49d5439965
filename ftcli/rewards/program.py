"""Runs the user's own agent outside the training process, in a new process for each rollout."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

from ftcli.errors import InputError
from ftcli.processes import LOOPBACK, kill_group
from ftcli.recipe.agents import AgentProgram
from ftcli.rewards.program_host import ProgramHost
from ftcli.rewards.toolbox import SETUP_SECONDS, allow_many_processes, fork_of
from ftcli.worker import Timeout, Worker, WorkerError


class Verdict(NamedTuple):
    """Says how a rollout's program ended."""

    reward: float | None = None
    fault: str = ""  # what it did, if it failed. The words follow "it"


class ProgramRunner:
    """Loads the agent once, and forks it for each rollout. Threads may share it."""

    def __init__(self, options: AgentProgram, base_url: str, model: str) -> None:
        """Starts the worker, in an environment that points OpenAI's clients at `base_url`."""
        allow_many_processes()
        self.options = options
        self._endpoint = {"base_url": base_url, "model": model}
        no_proxy = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK]))
        environment = {
            "OPENAI_AGENTS_DISABLE_TRACING": "1",  # that library would upload each rollout to OpenAI
            **os.environ,
            **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], base_url),
            **dict.fromkeys(["no_proxy", "NO_PROXY"], no_proxy),
            "OPENAI_MODEL": model,
        }
        self._worker = Worker.start(ProgramHost, environment)

    def __enter__(self) -> "ProgramRunner":
        options = self.options
        try:
            self._worker.call("load", options.function, options.command, options.folder, timeout=SETUP_SECONDS)
        except WorkerError as error:
            self.__exit__()
            raise InputError(f"trainer.agent cannot be loaded: it {error}\n  Correct the file, or the name.") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    def run(self, key: str, task: dict[str, Any], quiet_since: Callable[[], float]) -> Verdict:
        """Plays one rollout. Its timeout counts from `quiet_since`, so waiting for the model takes none of it."""
        started = time.monotonic()
        seconds = self.options.timeout
        arguments = task | self._endpoint | {"api_key": key}
        with closing(fork_of(self._worker)) as worker:
            try:
                reward, fault = worker.call(
                    "run", arguments, timeout=seconds, since=lambda: max(started, quiet_since())
                )
            except Timeout:
                return Verdict(fault=f"neither called the model nor ended for {seconds:g} seconds, and was stopped.")
            except WorkerError as error:
                reward, fault = None, str(error)
            else:
                kill_group(worker.pid)  # with whatever it has left running
        return Verdict(reward, fault.replace(key, "KEY"))
