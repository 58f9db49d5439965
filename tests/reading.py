"""Short ways from a file or a row to what ftcli makes of it."""

from toys import CHATML, EOS, toy_tokenizer

from ftcli.data.encode.chat_turns import ChatRenderer
from ftcli.data.encode.merging import Merger
from ftcli.data.encode.preference_pairs import PreferenceMerger, RewardMerger
from ftcli.data.encode.rendering import PlainRenderer
from ftcli.data.encode.tokens import Tokens
from ftcli.data.formats.conversation import Document
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.records import Record
from ftcli.data.sources.files import Reading
from ftcli.data.sources.reading import find, read_all
from ftcli.recipe.data import Columns, Preprocessing, Source, Task

TEMPLATES = {"prompt": "{text}", "completion": "{category}"}
TOKENIZERS = {kind: toy_tokenizer(kind) for kind in ("bytes", "pieces")}
BYTES = TOKENIZERS["bytes"]


def rows_of(path, keys, evaluation=False, **options):
    """Each row as its place and its texts."""
    source = Source(path=path, **keys, **options)
    records = read_all(find(source, evaluation), Reading(source, RecordParser(source).wanted))
    rows = [RecordParser(source).parse(record) for _, record in records]
    return [row[:2] if isinstance(row, Document) else (row.source, *(m.content for m in row.messages)) for row in rows]


def interpret(fields, task=Task.ANSWERS, **keys):
    return RecordParser(Columns(**keys), task).parse(Record("rows.jsonl", 7, fields))


def merger(tokenizer=BYTES, template=CHATML, cap=None, stops=(EOS,), task=Task.ANSWERS, **options):
    tokens, options = Tokens(tokenizer), Preprocessing(**options)
    renderer = ChatRenderer(tokens, template, stops, options.chat_template_args) if template else PlainRenderer(tokens)
    tokens.speed_up(renderer.marker_ids, renderer.sample)
    return {Task.ANSWERS: Merger, Task.SCORED_PAIRS: RewardMerger}.get(task, PreferenceMerger)(
        tokens, renderer, options, cap
    )


def merge(fields, *arguments, data=None, **options):
    return merger(*arguments, **options).merge(interpret(fields, options.get("task", Task.ANSWERS), **data or {}))


def texts(merged, tokenizer=BYTES):
    """Each sequence as its whole text and its trained text."""
    sequences = [sequence for example in merged.examples for sequence in example.sequences]
    return [(tokenizer.decode(s.ids), tokenizer.decode(s.ids[s.weights > 0])) for s in sequences]
