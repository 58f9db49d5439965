"""What `validate` can say about the data at once: local files exist, and their first rows fit the recipe."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from ftcli.data.formats.columns import column
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.formats.shaping import selected
from ftcli.data.records import DataError
from ftcli.data.sources.files import Found, Reading
from ftcli.data.sources.reading import find, read_all
from ftcli.recipe.conflict import Conflict
from ftcli.recipe.data import TEMPLATES, Columns, Data, Source, Task
from ftcli.recipe.load import load_recipe
from ftcli.recipe.machine import check_machine
from ftcli.recipe.pinning import with_defaults_in
from ftcli.recipe.schema import Recipe
from ftcli.recipe.shaping import holds_tools
from ftcli.recipe.template import columns

ROWS_CHECKED = 100
_OF_A_STREAM = 20_000  # rows in which to look for a column


def checked_recipe(
    path: Path,
    overrides: Sequence[str] | None,
    machine: bool,
    every_row: bool = False,
    text: str | None = None,
    data: bool = True,
) -> Recipe:
    """`machine` also asks whether this machine can train it. Without `data`, its files need not be here."""
    files = partial(check_files, every_row=every_row)
    return load_recipe(path, overrides or (), [files] * data + [check_machine] * machine, text)


def check_files(recipe: Recipe, every_row: bool = False) -> Iterator[Conflict]:
    """Without `every_row`, one good row is enough: a command that reads them all will list the bad ones together."""
    if recipe.output_dir:
        recipe = with_defaults_in(recipe.output_dir, recipe)  # as a resumed run will have them
    every_row = every_row and recipe.data.on_error == "stop"
    sources = [(key, source, recipe.trainer.task) for key, source in recipe.data.sources()]
    if expert := recipe.expert_data():
        sources += [("trainer.chord", source, Task.ANSWERS) for _, source in expert.sources()]
    for key, source, task in sources:
        try:
            if source.is_local:
                found = find(recipe.data.completed(source), key.startswith("data.eval"))
                yield from _check(key, source, recipe.data, task, found, every_row)
            elif "://" in source.path:
                from ftcli.data.sources.urls import require_package

                require_package(source)
        except DataError as error:
            yield Conflict(key, error.cause, error.fix)
    local = {key: source for key, source in recipe.data.sources() if source.is_local}
    with suppress(DataError):  # which is reported above
        files = {key: find(recipe.data.completed(source), key.startswith("data.eval")) for key, source in local.items()}
        yield from missing_tools(recipe.data, files)


def missing_tools(data: Data, files: dict[str, Found]) -> Iterator[Conflict]:
    """A row need not have the column that `tools` names, but some row must. `files` has the sources to look at."""
    readers: dict[str, dict[str, Source]] = {}
    for key, source in data.sources():
        if (tools := data.completed(source).tools) and not holds_tools(tools):
            readers.setdefault(f"{key}.tools" if source.tools else "data.tools", {})[key] = data.completed(source)
    for key, sources in readers.items():
        if sources.keys() <= files.keys() and not any(_has_tools(sources[one], files[one]) for one in sources):
            name = next(iter(sources.values())).tools
            yield Conflict(key, f"no row has a column {name}", "Correct the name, or remove the key.")


def _has_tools(source: Source, found: Found) -> bool:
    records = read_all(found, Reading(source, RecordParser(source).wanted))
    for _, record in islice(records, _OF_A_STREAM if source.streaming else None):
        with suppress(DataError):
            column(record, source.tools or "")
            return True
    return False


def _check(key: str, written: Source, data: Data, task: Task, found: Found, every_row: bool) -> Iterator[Conflict]:
    """A missing column is blamed on the template that names it, and the other templates are still checked."""
    source = data.completed(written)
    depends_on = (key, "trainer.type", *(f"data.{name}" for name in Columns.model_fields))
    while error := _first_fault(source, task, found, every_row):
        blamed = [name for name in TEMPLATES if error.column in columns(getattr(source, name) or "")]
        if not blamed:
            yield Conflict(key, error.cause, error.fix, depends_on)
            return
        owner = key if getattr(written, blamed[0]) else "data"
        yield Conflict(f"{owner}.{blamed[0]}", error.cause, error.fix, (key,) if owner == "data" else ())
        source = source.model_copy(update={blamed[0]: "checked"})


def _first_fault(source: Source, task: Task, found: Found, every_row: bool) -> DataError | None:
    parser = RecordParser(source, task)
    faults = []
    try:
        first = islice(selected(source, read_all(found, Reading(source, parser.wanted))), ROWS_CHECKED)
        for record in (record for _, record, is_kept in first if is_kept):
            try:
                parser.parse(record)
                if not every_row:
                    return None
            except DataError as error:
                faults.append(error)
    except DataError as error:
        faults.append(error)
    return next(iter(faults), None)
