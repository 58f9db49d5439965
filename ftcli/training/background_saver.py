"""Writes a checkpoint while training goes on. Every rank writes its own parts, and the first makes them visible.

Parts on a GPU are copied to CPU memory first. Those that are there already are not copied, so the next update waits
until they are written.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

from ftcli.disk import staging
from ftcli.disk.manifest import checksum
from ftcli.engines.base import Engine
from ftcli.engines.ranks import Ranks
from ftcli.runs.checkpoints import Progress, seal
from ftcli.runs.folder import RunFolder
from ftcli.runs.parts import Part, files_of_rank, write_parts

_AFTER_A_FAILURE = 60  # seconds that a failed run waits for a checkpoint that is under way


def all_reach(folder: RunFolder, ranks: Ranks) -> bool:
    """Whether every rank sees the first rank's run folder, and not one of its own at the same path."""
    with ExitStack() as stack:

        def mark() -> Path:
            with folder.writing():
                (path := stack.enter_context(staging.staged(folder.path.absolute() / "checkpoints"))).touch()
            return path

        return all(ranks.gather(ranks.from_first(mark).exists()))


class BackgroundSaver:
    """Has at most one checkpoint under way."""

    def __init__(self, engine: Engine, folder: RunFolder) -> None:
        self._engine = engine
        self._folder = folder
        self._ranks = replace(engine.ranks, control=engine.ranks.background)
        self._done: Future[None] | None = None
        self._thread: threading.Thread | None = None

    def start(self, progress: Progress, afterwards: Callable[[], None]) -> None:
        """Every rank calls it. Once the checkpoint is whole, the first rank runs `afterwards`."""
        self.finish()
        parts = {}
        written: Future[None] = Future()
        for key, part in self._engine.parts():
            is_lent = part.values.is_cpu and part.total > 1  # a counter stays on the CPU in any run
            parts[key] = part._replace(values=part.values.to("cpu", copy=not is_lent))
            if is_lent:
                self._engine.before_update = written.result
        done = self._done = Future()

        def run() -> None:
            try:
                self._write(progress, parts, written)
                if self._ranks.first:
                    afterwards()
                done.set_result(None)
            except Exception as error:
                for future in (future for future in (written, done) if not future.done()):
                    future.set_exception(error)

        self._thread = threading.Thread(target=run, daemon=True)  # or one that waits for a dead rank blocks the exit
        self._thread.start()

    def _write(self, progress: Progress, parts: dict[str, Part], written: Future[None]) -> None:
        ranks = self._ranks
        staged = self._folder.checkpoints.writing(progress.step) if ranks.first else nullcontext(Path())
        with self._folder.writing(), staged as own:
            partial = ranks.from_first(own.absolute)
            write_parts(parts, partial, ranks.control)
            parts.clear()
            written.set_result(None)
            by_rank = ranks.gather({path.name: checksum(path) for path in files_of_rank(partial, ranks.rank)})
            if ranks.first:
                seal(partial, progress, {name: value for checksums in by_rank for name, value in checksums.items()})

    def check(self) -> None:
        """Raises if the last checkpoint has failed."""
        if self._done and self._done.done():
            self._done.result()

    def finish(self) -> None:
        """Waits for the checkpoint that is under way, and raises if it fails."""
        if self._thread:
            self._thread.join()
        self.check()

    def finish_if_possible(self) -> None:
        """For a run that has failed, whose other ranks may be gone."""
        if self._thread:
            self._thread.join(_AFTER_A_FAILURE)
