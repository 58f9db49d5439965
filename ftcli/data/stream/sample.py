"""What stands for a streamed source in the dry run and the memory plan: its first rows."""

from ftcli.data.cache.blocks import BlockMaker, SortedBy
from ftcli.data.cache.store import Store
from ftcli.data.cache.tokenising import Tokenised, Tokeniser, bad_rows
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.records import DataError
from ftcli.data.sources.files import Found, joined_digest
from ftcli.data.stream.buffers import Buffers
from ftcli.recipe.data import Source


class SamplingTokeniser(Tokeniser):
    """Tokenises only a sample of a source that streams, and any other whole."""

    def buffers(self, source: Source, found: Found) -> Buffers:
        return Buffers(source, found, BlockMaker(RecordParser(source, self.task), self.merger, (None, None)))

    def tokenise(self, key: str, source: Source, found: Found, sorted_by: SortedBy = (None, None)) -> Tokenised:
        if not source.streaming:
            return super().tokenise(key, source, found, sorted_by)
        sample = self.buffers(source, found).sample()
        store = Store(sample.block, [file.name for file in found.files])
        if not len(store.rows):
            raise DataError(source.name, "has no rows", "Give another source.")
        if store.summary.bad and not self.skip_bad_rows:
            raise bad_rows(store.summary, whole=False)
        # Reading every byte would take too long. A resumed run also checks the buffer that it stopped in.
        sizes = [0 if file.url else file.path.stat().st_size for file in found.files]
        return Tokenised(key, source, found, joined_digest([sample.digest, str(sizes)]), store, cached=False)
