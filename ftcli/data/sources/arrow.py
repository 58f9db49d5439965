"""Reads Parquet and Arrow files, which are also what `datasets` keeps."""

import json
import math
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ftcli.data.records import Binary, Number, Record, Struct, Unusable, parse_json
from ftcli.data.sources.files import DataFile
from ftcli.errors import first_line
from ftcli.recipe.data import Format

_BATCH = 256
Convert = Callable[[Any], Any]


def read_arrow(file: DataFile) -> Iterator[Record]:
    """Yields the rows of a Parquet or Arrow file."""
    with file.open() as raw:
        try:
            yield from _records(file, *_open(raw, file.format))
        except pa.ArrowException as error:
            raise file.damaged(error) from error


def _open(raw: IO[bytes], kind: Format) -> tuple[Any, Iterator[Any]]:
    """Returns a file's schema and its batches of rows."""
    if kind == Format.PARQUET:
        parquet = pq.ParquetFile(raw, pre_buffer=False, buffer_size=1 << 20)  # or it keeps all that it has read
        return parquet.schema_arrow, parquet.iter_batches(_BATCH, use_threads=False)
    has_footer = raw.read(6) == b"ARROW1"
    raw.seek(0)
    if has_footer:
        reader = pa.ipc.open_file(raw)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    reader = pa.ipc.open_stream(raw)
    return reader.schema, iter(reader)


def _records(file: DataFile, schema: Any, batches: Iterator[Any]) -> Iterator[Record]:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features") or {}
    converters = [_label_converter(features.get(field.name)) or _converter(field.type) for field in schema]
    for number, row in enumerate(_rows(batches), 1):
        values = map(_converted, converters, row)
        yield Record(file.name, number, dict(zip(schema.names, values, strict=True)))


def _rows(batches: Iterator[Any]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        for start in range(0, len(batch), _BATCH):  # a file's batch may be of any size
            columns = batch.slice(start, _BATCH).columns
            yield from zip(*map(_values, columns), strict=True)


def _converted(convert: Convert, value: Any) -> Any:
    if value is None or isinstance(value, Unusable):
        return value
    return convert(value)


def _values(column: Any) -> list[Any]:
    """Returns a column's values. If pyarrow cannot convert them all, only those that fail are Unusable."""
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError) as error:
        if len(column) == 1:
            return [Unusable(f"cannot be read ({first_line(error)})", "Correct the value.")]
        return [_values(column.slice(index, 1))[0] for index in range(len(column))]


def _label_converter(feature: Any) -> Convert | None:
    """Returns the converter from a class's number to its name, if the column is a ClassLabel.

    `datasets` stores a class as its number, and -1 for no class.
    """
    if not isinstance(feature, dict) or feature.get("_type") != "ClassLabel":
        return None
    return dict(enumerate(feature.get("names") or ())).get


def _converter(kind: Any) -> Convert:
    """Returns the function that turns pyarrow's value of this type into what a JSON file would give."""
    if getattr(kind, "extension_name", "") == "arrow.json":
        return _json
    if pa.types.is_struct(kind):
        inner = {field.name: _converter(field.type) for field in kind}
        return lambda value: Struct({key: _converted(inner[key], member) for key, member in value.items()})
    if pa.types.is_map(kind):
        convert_item = _converter(kind.item_type)
        return lambda value: {str(key): _converted(convert_item, item) for key, item in value}
    if hasattr(kind, "value_field"):  # the several kinds of list
        convert_item = _converter(kind.value_type)
        return lambda value: [_converted(convert_item, item) for item in value]
    if pa.types.is_float32(kind):
        return _single_precision
    return _scalar


def _json(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text


def _single_precision(value: float) -> Any:
    """Returns a float32 in its shortest spelling: 0.1, and not the 0.10000000149011612 that it widens to."""
    if math.isnan(value):
        return None
    shortest = pa.scalar(value, pa.float32()).cast(pa.string()).as_py()
    return Number(repr(float(shortest)))


def _scalar(value: Any) -> Any:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            fix = "Use a column of text. A column of images goes in data.images, and audio cannot be trained."
            return Binary("holds bytes that are not text", fix, value)
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, str | int | float):
        return value
    return str(value)
