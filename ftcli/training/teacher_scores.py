"""Gets a teacher's likeliest tokens from a model in memory, and keeps them in the cache for a run without that model.

A cache entry belongs to one teacher and its settings. Each of its files holds some sequences, which are found by a
digest of their tokens, and is named by a digest of its own bytes. So any run with that teacher shares the scores, a
killed run keeps its whole files, and a damaged file is noticed and made again.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors import numpy as safe_numpy

from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import runs_of
from ftcli.disk import cache
from ftcli.disk.fingerprint import file_digest
from ftcli.disk.staging import write_file
from ftcli.engines.ranks import Ranks
from ftcli.errors import RunError
from ftcli.forward.head.top_k import Likeliest, TopK
from ftcli.observer import Observer
from ftcli.training.runner import ModelRunner

FORMAT_VERSION = 1
_SAVE_EVERY = 60  # seconds
_TOKENS_AT_ONCE = 16_384  # for each rank


def top_k_of(runner: ModelRunner, readout: Likeliest, examples: Sequence[Example]) -> list[TopK]:
    """Returns the model's likeliest tokens for each sequence of the examples. It raises if a score is not finite."""
    scores = [readout.unpacked(values) for values in runner.log_probs(examples, readout)]
    sources = (example.source for example in examples for _ in example.sequences)
    for source, top in zip(sources, scores, strict=True):
        if not np.isfinite(top.log_probs).all():
            raise RunError(
                f"The teacher's scores are not finite on {source}.\n  Use bf16 or fp32, or look at that record."
            )
    return scores


def _key(sequence: TokenSequence) -> bytes:
    return hashlib.blake2b(sequence.ids.tobytes() + (sequence.weights != 0).tobytes(), digest_size=16).digest()


@dataclass
class StoredScores:
    """Looks a teacher's scores up in the cache, once `fill` has put them there."""

    folder: Path  # the cache entry
    ranks: Ranks
    observer: Observer
    _places: dict[bytes, tuple[Path, slice]] = field(default_factory=dict)  # each sequence's file, and its rows there

    def __call__(self, examples: Sequence[Example]) -> list[TopK]:
        return self.ranks.together(lambda: [self._read(s) for example in examples for s in example.sequences])

    def _read(self, sequence: TokenSequence) -> TopK:
        path, rows = self._places[_key(sequence)]
        try:
            with safe_open(path, "np") as file:
                return TopK(file.get_slice("ids")[rows], file.get_slice("log_probs")[rows])
        except (OSError, SafetensorError) as error:
            fix = "Run the same command, which computes them again and resumes."
            raise RunError(f"The teacher's stored scores in {path} can no longer be read.\n  {fix}") from error

    def fill(self, examples: Iterable[Example], load: Callable[[], Callable[[Sequence[Example]], list[TopK]]]) -> None:
        """Scores the sequences that the cache lacks on any rank. `load` gives the teacher, and is called only then."""
        wanted = {_key(s): Example(example.source, (s,)) for example in examples for s in example.sequences}
        with cache.locked(self.folder):
            for path in sorted(self.folder.glob("*.safetensors")):
                self._open(path, wanted)
        lacking = set[bytes]().union(*self.ranks.gather(wanted.keys() - self._places.keys()))
        missing = [example for key, example in wanted.items() if key in lacking]
        if missing:
            self.observer.note(f"Scoring {len(missing):,} of {len(wanted):,} sequences with the teacher, for the cache")
            self._compute(missing, load())

    def _open(self, path: Path, wanted: dict[bytes, Example]) -> None:
        """Notes where a file's sequences are, if any is wanted. A damaged file is deleted."""
        with suppress(OSError, SafetensorError):
            places = _places_in(path)
            if places.keys().isdisjoint(wanted):
                return
            if file_digest(path) == path.stem:
                self._places = places | self._places
                return
        self.observer.warn_from_rank(f"{path} is damaged, so the teacher's scores in it are computed again")
        with cache.writing(self.folder):
            path.unlink(missing_ok=True)

    def _compute(self, missing: list[Example], score: Callable[[Sequence[Example]], list[TopK]]) -> None:
        """Scores examples of one sequence each, and writes a file every minute and at the end."""
        unsaved: dict[bytes, TopK] = {}
        saved_at = time.monotonic()
        done = 0
        for examples in runs_of(missing, lambda example: example.tokens, _TOKENS_AT_ONCE * self.ranks.size):
            unsaved.update(zip((_key(example.sequences[0]) for example in examples), score(examples), strict=True))
            done += len(examples)
            self.observer.progress("Teacher", done, done / len(missing))
            if any(self.ranks.gather(done == len(missing) or time.monotonic() - saved_at >= _SAVE_EVERY)):
                self.ranks.together(lambda: self._write(unsaved))
                unsaved.clear()
                saved_at = time.monotonic()
        self.observer.progress_done()

    def _write(self, scores: dict[bytes, TopK]) -> None:
        """Adds a file to the entry. Every rank does, since machines may not share a cache; their files are the same."""
        arrays = TopK.joined(list(scores.values()))._asdict()
        arrays["keys"] = np.frombuffer(b"".join(scores), np.uint8).reshape(len(scores), -1)
        arrays["ends"] = np.cumsum([len(top.ids) for top in scores.values()])
        content = safe_numpy.save(arrays)
        path = self.folder / f"{hashlib.sha256(content).hexdigest()}.safetensors"
        with cache.locked(self.folder), cache.writing(self.folder):
            self.folder.mkdir(exist_ok=True)
            if not path.exists() or file_digest(path) != path.stem:
                write_file(path, content)
        self._places |= _places_in(path)


def _places_in(path: Path) -> dict[bytes, tuple[Path, slice]]:
    with safe_open(path, "np") as file:
        ends = file.get_tensor("ends").tolist()
        rows = map(slice, [0, *ends], ends)
        return {key.tobytes(): (path, place) for key, place in zip(file.get_tensor("keys"), rows, strict=False)}
