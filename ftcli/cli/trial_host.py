"""Runs a sweep's trials one after another in a worker's process, so that each can take over the model before it."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from ftcli.cli.common import guarded
from ftcli.cli.train import run_train
from ftcli.worker import Host

if TYPE_CHECKING:
    from ftcli.build.reuse import Reusable


class TrialHost(Host):
    """Runs `ftcli train --json` on request."""

    _reusable: "Reusable | None" = None

    def train(self, recipe: Path, overrides: list[str], log: Path) -> dict[str, Any]:
        """Trains a trial, and returns the document that the command prints, or an error in the same form."""
        # The descriptors are redirected, since a trial on several devices prints from the processes that it launches.
        with log.open("ab") as messages, tempfile.TemporaryFile() as document:
            os.dup2(messages.fileno(), 2)
            os.dup2(document.fileno(), 1)
            status = self._exit_status(recipe, overrides)
            sys.stdout.flush()
            document.seek(0)
            return json.loads(document.read() or "{}") or {"error": f"Training ended with status {status}."}

    def _exit_status(self, recipe: Path, overrides: list[str]) -> int:
        try:
            with guarded(as_json=True, debug=False):  # which quiets the libraries before they are imported
                from ftcli.build.reuse import Reusable

                self._reusable = self._reusable or Reusable()
            run_train(recipe, overrides, as_json=True, reusable=self._reusable)
        except typer.Exit as ending:
            return ending.exit_code
