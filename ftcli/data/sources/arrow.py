"""Parquet and Arrow files, which are also what `datasets` keeps."""

import json
import math
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ftcli.data.records import Binary, Number, Record, Struct, Unusable, parse_json
from ftcli.data.sources.files import DataFile, Reading
from ftcli.errors import first_line
from ftcli.recipe.data import Format

_BATCH = 256
Convert = Callable[[Any], Any]


def read_arrow(file: DataFile, reading: Reading) -> Iterator[Record]:
    """The rows of a Parquet or Arrow file."""
    with file.open() as raw:
        try:
            yield from _records(file, *_open(raw, file.format))
        except pa.ArrowException as error:
            raise file.damaged(error) from error


def _open(raw: IO[bytes], kind: Format) -> tuple[Any, Iterator[Any]]:
    if kind == Format.PARQUET:
        parquet = pq.ParquetFile(raw, pre_buffer=False, buffer_size=1 << 20)  # or it keeps all that it has read
        return parquet.schema_arrow, parquet.iter_batches(_BATCH, use_threads=False)
    has_footer = raw.read(6) == b"ARROW1"
    raw.seek(0)
    reader = pa.ipc.open_file(raw) if has_footer else pa.ipc.open_stream(raw)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches)) if has_footer else iter(reader)


def _records(file: DataFile, schema: Any, batches: Iterator[Any]) -> Iterator[Record]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    converters = [_label(features.get(field.name)) or _converter(field.type) for field in schema]
    rows = (
        row
        for batch in batches
        for start in range(0, len(batch), _BATCH)
        for row in zip(*map(_values, batch.slice(start, _BATCH).columns), strict=True)
    )
    for number, row in enumerate(rows, 1):
        values = (
            v if v is None or isinstance(v, Unusable) else convert(v)
            for v, convert in zip(row, converters, strict=True)
        )
        yield Record(file.name, number, dict(zip(schema.names, values, strict=True)))


def _values(column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError) as error:
        if len(column) == 1:
            return [Unusable(f"cannot be read ({first_line(error)})", "Correct the value.")]
        return [_values(column.slice(index, 1))[0] for index in range(len(column))]


def _label(feature: Any) -> Convert | None:
    """`datasets` stores a class as its number, and -1 for none."""
    if not isinstance(feature, dict) or feature.get("_type") != "ClassLabel":
        return None
    return dict(enumerate(feature.get("names") or ())).get


def _converter(kind: Any) -> Convert:
    """From what pyarrow gives to what a JSON file would. It is never given None."""
    if getattr(kind, "extension_name", "") == "arrow.json":
        return _json
    if pa.types.is_struct(kind):
        inner = {field.name: _converter(field.type) for field in kind}
        return lambda value: Struct({key: None if v is None else inner[key](v) for key, v in value.items()})
    if pa.types.is_map(kind):
        item = _converter(kind.item_type)
        return lambda value: {str(key): None if v is None else item(v) for key, v in value}
    if hasattr(kind, "value_field"):  # the several kinds of list
        item = _converter(kind.value_type)
        return lambda value: [None if v is None else item(v) for v in value]
    return _single_precision if pa.types.is_float32(kind) else _scalar


def _json(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text


def _single_precision(value: float) -> Any:
    """0.1, not the 0.10000000149011612 that it widens to."""
    return None if math.isnan(value) else Number(repr(float(pa.scalar(value, pa.float32()).cast(pa.string()).as_py())))


def _scalar(value: Any) -> Any:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            fix = "Use a column of text. One of images goes in data.images, and audio cannot be trained."
            return Binary("holds bytes that are not text", fix, value)
    if isinstance(value, float) and math.isnan(value):
        return None
    return value if isinstance(value, str | int | float) else str(value)
