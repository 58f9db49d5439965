"""Holds what runs inside the worker of the user's own agent, and inside its fork for each rollout."""

import gc
import inspect
import json
import os
import secrets
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from ftcli.rewards.hosts import as_reward, seed_generators
from ftcli.rewards.user_code import UserCodeHost, call_with, globals_beside, load, shortened

_KEY_VARIABLE = "OPENAI_API_KEY"
_QUOTED = 300  # characters of a command's last line


class ProgramHost(UserCodeHost):
    """Runs the agent's function or command. The first worker only loads the file."""

    can_fork = True

    def load(self, function: str | None, command: list[str], folder: Path | None) -> None:
        """Loads any function, and finds the clients that its file has made already, which need each rollout's key."""
        self._command = command
        self._folder = folder
        self._clients: list[Any] = []
        if not function:
            return
        os.environ[_KEY_VARIABLE] = stand_in = f"ftcli-{secrets.token_hex(8)}"
        self.running = function
        inspect.signature(load(function))
        if "openai" in sys.modules:
            import_module("openai.resources.chat")  # which each fork would otherwise import at its first call
            kinds = sys.modules["openai"].OpenAI, sys.modules["openai"].AsyncOpenAI
            clients = (value for value in gc.get_objects() if issubclass(type(value), kinds))
            self._clients = [client for client in clients if client.api_key == stand_in]

    def run(self, arguments: dict[str, Any]) -> tuple[float | None, str]:
        """Plays a rollout. Returns its reward, or else why it gave none. A function's exception is passed on."""
        os.environ[_KEY_VARIABLE] = arguments["api_key"]
        if self._command:
            return self._run_command(arguments)
        for client in self._clients:
            client.api_key = arguments["api_key"]
        seed_generators(arguments["seed"], globals_beside(self.running))
        returned = self.awaited(call_with(load(self.running), arguments))
        try:
            return as_reward(returned), ""
        except ValueError:
            return None, f"returned {shortened(repr(returned), 60)}, which must be the reward: a number, or None."

    def _run_command(self, arguments: dict[str, Any]) -> tuple[float | None, str]:
        # Files, because a pipe would stay open as long as anything that the command has started.
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            given = json.dumps(arguments).encode()
            status = subprocess.run(
                self._command, input=given, stdout=output, stderr=errors, cwd=self._folder
            ).returncode
            if status:
                return None, f"ended with status {status}: {_last_line(errors) or _last_line(output)}"
            line = _last_line(output)
        try:
            return as_reward(None if line in ("null", "None") else float(line)), ""
        except ValueError:
            return None, f"printed {line!r} as its last line, which must be the reward: a number, or null."


def _last_line(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace").strip().rpartition("\n")[2][:_QUOTED]
