"""What stands for a streamed source in the dry run and the memory plan: its first rows."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from ftcli.data.cache.blocks import BlockMaker, Check, SortedBy
from ftcli.data.cache.store import Store
from ftcli.data.cache.tokenising import Tokenised, Tokeniser, bad_rows
from ftcli.data.encode.merging import TOO_LONG, Merged
from ftcli.data.formats.conversation import Document, Row
from ftcli.data.formats.detect import RAW_TEXT
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.records import DataError
from ftcli.data.sources.files import Found
from ftcli.data.stream.buffers import Buffer, Buffers
from ftcli.disk.fingerprint import joined_digest
from ftcli.recipe.data import Overflow, Source

NO_IMAGES = ("has an image, and rows with images cannot be streamed", "Remove streaming.")


class SamplingTokeniser(Tokeniser):
    """Tokenises only a sample of a source that streams, and any other whole."""

    def buffers(self, source: Source, found: Found, check: Check | None = None) -> Buffers:
        found = replace(found, files=list(map(replace, found.files)))  # unopened, so that they can go to a worker
        return Buffers(source, found, BlockMaker(RecordParser(source, self.task), self.merger, (None, None), check))

    def tokenise(self, key: str, source: Source, found: Found, sorted_by: SortedBy = (None, None)) -> Tokenised:
        if not source.streaming:
            return super().tokenise(key, source, found, sorted_by)
        sample = self.buffers(source, found).sample()
        # This much is quick. A run's identity has a digest of the whole source too; see `contents_digest`.
        marks = [sample.digest, str([file.size for file in found.files]), found.revision or ""]
        return Tokenised(key, source, found, joined_digest(marks), self._store(sample, source, found), cached=False)

    def enlarged(self, origin: Tokenised, times: int) -> Tokenised:
        sample = self.buffers(origin.source, origin.found).sample(times)
        return replace(origin, store=self._store(sample, origin.source, origin.found))

    def _store(self, sample: Buffer, source: Source, found: Found) -> Store:
        store = Store(sample.block, [file.name for file in found.files])
        if not len(store.rows):
            raise DataError(source.name, "has no rows", "Give another source.")
        if store.summary.bad and not self.skip_bad_rows:
            raise bad_rows(store.summary, whole=False)
        if store.rows["images"].any():
            raise DataError(store.place(int(store.rows["images"].argmax())), *NO_IMAGES)
        return store


@dataclass(frozen=True)
class LikeTheSample:
    """Makes a bad row of a later one that would have been built for, or refused, had it been in the sample."""

    formats: Collection[str]  # the sample's. They decide which stop tokens are trained
    overflow: Overflow

    def __call__(self, row: Row, merged: Merged) -> None:
        if isinstance(row, Document) not in {name == RAW_TEXT for name in self.formats}:
            cause = f"is {'' if isinstance(row, Document) else 'not '}raw text, unlike the stream's first rows"
            raise DataError(row.source, cause, "List raw text and conversations as separate sources.")
        if any(example.image_ids for example in merged.examples):
            raise DataError(row.source, *NO_IMAGES)
        if merged.dropped == TOO_LONG and self.overflow == Overflow.ERROR:
            cause = f"has {merged.length:,} tokens, which is over the limit"
            raise DataError(row.source, cause, "Change preprocessing.overflow.")
