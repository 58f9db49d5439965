"""The reference's log-probabilities: computed once for each example that the run will visit, and kept with the run.

They are computed in the batches that training will use, so that the policy's first scores equal them exactly.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors import numpy as safe_numpy

from ftcli.data.dataset import Order
from ftcli.data.example import Example, Examples
from ftcli.errors import RunError
from ftcli.observer import Observer
from ftcli.runs.folder import REFERENCE, RunFolder
from ftcli.runs.identity import Identity
from ftcli.training.runner import ModelRunner

_SAVE_EVERY = 60  # seconds


class Referenced(Examples):
    """Examples whose sequences have the column `reference`."""

    def __init__(self, examples: Sequence[Example], trained: bool) -> None:
        self.examples = examples
        self.trained = trained
        self.log_probs = np.full((len(examples), len(examples[0].sequences) if examples else 1), np.nan, np.float32)

    def __len__(self) -> int:
        return len(self.examples)

    def at(self, index: int) -> Example:
        example = self.examples[index]
        sides = zip(example.sequences, self.log_probs[index].tolist(), strict=True)
        return Example(example.source, tuple(sequence.having(reference=value) for sequence, value in sides))


@dataclass
class Reference:
    """The reference model's log-probability of every sequence, computed once and kept in the run folder."""

    identity: Identity
    order: Order
    observer: Observer
    held_out: Sequence[Sequence[int]] | None = None  # the groups of rows that evaluation scores; None is one of all
    sets: dict[str, Referenced] = field(default_factory=dict)

    def of(self, name: str, examples: Sequence[Example], trained: bool) -> Referenced:
        """`trained` says that the examples are visited in the run's order, and not all at once."""
        return self.sets.setdefault(name, Referenced(examples, trained))

    def missing(self) -> Iterator[tuple[Referenced, list[int]]]:
        """The rows that have no value yet, a step at a time."""
        for rows in self.sets.values():
            wanted = np.isnan(rows.log_probs[:, 0])
            steps = map(self.order.rows_of, range(1, self.identity.steps + 1)) if rows.trained else None
            left = int(wanted.sum())
            for step in steps or self.held_out or [range(len(rows))]:
                if not left:
                    break
                if new := [row for row in step if wanted[row]]:
                    wanted[new], left = False, left - len(set(new))
                    yield rows, new

    def fill(self, runner: ModelRunner, save: Callable[[], None] = lambda: None) -> None:
        """`runner` must be of the reference model: the policy's are until a checkpoint is restored or a step taken."""
        work = list(self.missing())
        done = 0
        saved_at = time.monotonic()
        total = sum(len(new) for _, new in work)
        if work:
            self.observer.note("Scoring the data with the reference model, once")
        for rows, new in work:
            values = runner.totals([rows.examples[row] for row in new]).reshape(len(new), -1)
            if len(bad := np.flatnonzero(~np.isfinite(values).all(1))):
                cause = f"The reference's log-probability is not finite on {rows.examples[new[bad[0]]].source}."
                raise RunError(f"{cause}\n  Use bf16 or fp32, or look at that record.")
            rows.log_probs[new], done = values, done + len(new)
            self.observer.progress("Reference", done, done / total)
            if time.monotonic() - saved_at > _SAVE_EVERY:
                save()
                saved_at = time.monotonic()
        self.observer.progress_done()
        if self.sets:
            save()

    def to_bytes(self) -> bytes:
        tensors = {name: rows.log_probs for name, rows in self.sets.items()}
        return safe_numpy.save(tensors, {"made_from": self._made_from})

    def stored(self, run: RunFolder) -> dict[str, NDArray[np.float32]]:
        """Nothing, unless the run's file is as it was written, and from the same tokens and weights."""
        manifest = run.manifest()
        if manifest.files.get(REFERENCE) is None:  # it has none, or one with no checksum to go by
            return {}
        if fault := manifest.fault(lambda name: name == REFERENCE):
            self.observer.warn(f"{fault}, so the reference's scores are computed again")
            return {}
        with suppress(OSError, SafetensorError), safe_open(run.reference, "np") as file:
            if (file.metadata() or {}).get("made_from") == self._made_from:
                return {name: file.get_tensor(name) for name in self.sets}
        return {}

    def adopt(self, stored: dict[str, NDArray[np.float32]]) -> None:
        for name, values in stored.items():
            self.sets[name].log_probs[:] = values

    @property
    def _made_from(self) -> str:
        return json.dumps([self.identity.tokens, self.identity.fingerprints, self.identity.recipe.trainer.precision])
