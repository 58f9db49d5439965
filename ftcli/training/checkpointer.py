"""Saves an engine's weights and optimizer state as checkpoints, and restores them.

If there are several ranks and all reach the run folder, each writes its shards while training goes on, and the first
then makes the checkpoint visible. Otherwise the first rank gathers whole tensors and writes them, and training waits.
"""

import threading
from collections import ChainMap, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ftcli.disk import staging
from ftcli.engines.base import Engine
from ftcli.engines.ranks import Ranks
from ftcli.runs.checkpoints import (
    SHARDED_FORMAT,
    CheckpointReader,
    Progress,
    Shard,
    checksums_of,
    fingerprint,
    require_complete,
    save_shards,
    seal,
)
from ftcli.runs.folder import RunFolder

_SECONDS_AFTER_A_FAILURE = 60  # that a failed run waits for a checkpoint that is under way


def all_reach(folder: RunFolder, ranks: Ranks) -> bool:
    """Returns whether every rank sees the first rank's run folder, and not a local folder at the same path."""
    with ExitStack() as stack:

        def leave_marker() -> Path:
            with folder.writing():
                marker = stack.enter_context(staging.staged(folder.path.absolute() / "checkpoints"))
                marker.touch()
            return marker

        return all(ranks.gather(ranks.from_first(leave_marker).exists()))


class Checkpointer:
    """Moves an engine's state to and from a run folder. At most one checkpoint is being written at a time."""

    def __init__(self, engine: Engine, folder: RunFolder) -> None:
        """Finds out whether the ranks share the folder, so every rank must call it."""
        self._engine = engine
        self._folder = folder
        self._is_folder_shared = engine.ranks.size > 1 and all_reach(folder, engine.ranks)
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    def save(self, progress: Progress, afterwards: Callable[[], None], by_first_rank: bool) -> None:
        """Writes a checkpoint, or starts to. Once it is complete, the first rank calls `afterwards`.

        With `by_first_rank`, the first rank writes it now even if the folder is shared. On an engine that does not
        shard, that needs no other rank.
        """
        self.finish()
        if self._is_folder_shared and not by_first_rank:
            self._start_in_background(progress.model_copy(update={"format_version": SHARDED_FORMAT}), afterwards)
            return
        tensors = self._engine.shards(whole=True)
        if self._engine.ranks.first:
            with self._folder.writing(), self._folder.checkpoints.writing(progress.step) as partial:
                seal(partial, progress, checksums_of(save_shards(tensors, partial)))
            afterwards()
        # Each tensor is gathered as it is asked for, so the other ranks must go through them too.
        deque(tensors, maxlen=0)

    def _start_in_background(self, progress: Progress, afterwards: Callable[[], None]) -> None:
        shards = {}
        written: Future[None] = Future()
        for key, shard in self._engine.shards():
            # A shard on a GPU is copied to CPU memory. If it is there already, a copy would double the memory, so the
            # next update waits for the write instead. Counters are on the CPU in any run, and must not cause that wait.
            is_borrowed = shard.values.is_cpu and shard.total > 1
            shards[key] = shard._replace(values=shard.values.to("cpu", copy=not is_borrowed))
            if is_borrowed:
                self._engine.before_update = written.result

        def run() -> None:
            try:
                self._write_with_other_ranks(progress, shards, written)
                if self._engine.ranks.first:
                    afterwards()
            except Exception as error:
                self._failure = error
                if not written.done():
                    written.set_exception(error)

        self._thread = threading.Thread(target=run, daemon=True)  # or a wait for a dead rank would block the exit
        self._thread.start()

    def _write_with_other_ranks(self, progress: Progress, shards: dict[str, Shard], written: Future[None]) -> None:
        # Ranks must make a group's calls in the same order, so this thread cannot share the training thread's group.
        ranks = replace(self._engine.ranks, control=self._engine.ranks.background)
        staged = self._folder.checkpoints.writing(progress.step) if ranks.first else nullcontext(Path())
        with self._folder.writing(), staged as staged_path:
            partial = ranks.from_first(staged_path.absolute)
            slices_by_rank = ranks.gather({key: shard.elements for key, shard in shards.items()})
            if ranks.first:
                require_complete(slices_by_rank, {key: shard.total for key, shard in shards.items()})

            def write_files() -> list[Path]:
                with self._folder.writing():
                    return save_shards(shards.items(), partial, ranks.rank)

            paths = ranks.together(write_files)
            shards.clear()
            written.set_result(None)  # the next update need not wait for the checksums
            checksums_by_rank = ranks.gather(checksums_of(paths))
            if ranks.first:
                seal(partial, progress, dict(ChainMap(*checksums_by_rank)))

    def check(self) -> None:
        """Raises the failure of a checkpoint that was being written in the background, if there was one."""
        if self._failure:
            raise self._failure

    def finish(self) -> None:
        """Waits for the checkpoint that is under way, and raises if it fails."""
        if self._thread:
            self._thread.join()
        self.check()

    def finish_if_possible(self) -> None:
        """Waits a limited time for the checkpoint that is under way. After a failure, other ranks may be gone."""
        if self._thread:
            self._thread.join(_SECONDS_AFTER_A_FAILURE)

    def restore(self, checkpoint: Path, step: int) -> None:
        """Loads a checkpoint into the engine.

        Each rank reads its slices. Unless all see the same checkpoint, the first reads whole tensors and sends them.
        """
        ranks = self._engine.ranks
        seen = ranks.gather(fingerprint(checkpoint))
        if seen.count(seen[0]) == ranks.size:
            self._engine.restore(CheckpointReader(checkpoint).read, step)
            return
        reader = CheckpointReader(checkpoint) if ranks.first else None

        def read_through_first_rank(key: str, elements: slice) -> Tensor:
            whole = reader.read(key) if reader else None
            return ranks.broadcast(whole)[elements]

        self._engine.restore(read_through_first_rank, step)
