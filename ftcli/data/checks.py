"""Makes the quick checks of a recipe's data: that local files exist, and that their first rows fit the recipe."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from ftcli.data.formats.columns import column
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.formats.shaping import kept_records
from ftcli.data.records import DataError
from ftcli.data.sources.files import Found, Reading
from ftcli.data.sources.reading import find, read_all
from ftcli.recipe.conflicts import Conflict
from ftcli.recipe.data import TEMPLATES, Columns, Data, Source, Task
from ftcli.recipe.load import load_recipe
from ftcli.recipe.machine import check_machine
from ftcli.recipe.pinning import with_defaults_in
from ftcli.recipe.schema import Recipe
from ftcli.recipe.shaping import holds_tools
from ftcli.recipe.template import columns

ROWS_CHECKED = 100
_STREAM_ROWS_SEARCHED = 20_000  # for the column of tools


def checked_recipe(
    path: Path,
    overrides: Sequence[str] | None,
    machine: bool,
    every_row: bool = False,
    text: str | None = None,
    data: bool = True,
) -> Recipe:
    """Loads a recipe, and raises an InputError that lists whatever is wrong with it.

    With `data` it checks the data files too; see `check_files` for `every_row`. With `machine` it checks that this
    machine can train the recipe. If `text` is given, it is read in place of the file.
    """
    checks: list[Callable[[Recipe], Iterable[Conflict]]] = []
    if data:
        checks.append(partial(check_files, every_row=every_row))
    if machine:
        checks.append(check_machine)
    return load_recipe(path, overrides or (), checks, text)


def check_files(recipe: Recipe, every_row: bool = False) -> Iterator[Conflict]:
    """Yields a conflict for each source that cannot be found, or whose first rows do not fit the recipe.

    Without `every_row`, one good row is enough: a command that reads them all will list the bad rows together.
    """
    if recipe.output_dir:
        recipe = with_defaults_in(recipe.output_dir, recipe)  # as a resumed run will have them
    every_row = every_row and recipe.data.on_error == "stop"
    sources = [(key, source, recipe.data, recipe.trainer.task) for key, source in recipe.data.sources()]
    expert = recipe.expert_data()
    if expert:
        sources += [("trainer.chord", source, expert, Task.ANSWERS) for _, source in expert.sources()]
    prompts = recipe.trainer.drift_prompts
    if prompts:
        sources.append(("trainer.drift_prompts", prompts, Data(train=prompts), Task.PROMPTS))
    for key, source, data, task in sources:
        try:
            if source.is_local:
                found = find(data.completed(source), key.startswith("data.eval"))
                yield from _check_source(key, source, data, task, found, every_row)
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
    """Yields a conflict for each `tools` key that names a column which no row has.

    `files` has the files of each source by its key. A `tools` key is checked only if all its sources are there.
    """
    sources_by_tools_key: dict[str, dict[str, Source]] = {}
    for key, source in data.sources():
        completed = data.completed(source)
        if completed.tools and not holds_tools(completed.tools):
            tools_key = f"{key}.tools" if source.tools else "data.tools"
            sources_by_tools_key.setdefault(tools_key, {})[key] = completed
    for tools_key, sources in sources_by_tools_key.items():
        if sources.keys() <= files.keys() and not any(_has_tools(sources[key], files[key]) for key in sources):
            name = next(iter(sources.values())).tools
            yield Conflict(tools_key, f"no row has a column {name}", "Correct the name, or remove the key.")


def _has_tools(source: Source, found: Found) -> bool:
    records = read_all(found, Reading(source, RecordParser(source).wanted))
    for _, record in islice(records, _STREAM_ROWS_SEARCHED if source.streaming else None):
        with suppress(DataError):
            column(record, source.tools or "")
            return True
    return False


def _check_source(
    key: str, written: Source, data: Data, task: Task, found: Found, every_row: bool
) -> Iterator[Conflict]:
    """Yields the faults in a source's first rows.

    A missing column is blamed on the template that names it, and the other templates are still checked.
    """
    source = data.completed(written)
    depends_on = (key, "trainer.type", *(f"data.{name}" for name in Columns.model_fields))
    while error := _first_fault(source, task, found, every_row):
        blamed = [name for name in TEMPLATES if error.column in columns(getattr(source, name) or "")]
        if not blamed:
            yield Conflict(key, error.cause, error.fix, depends_on)
            return
        template = blamed[0]
        if getattr(written, template):
            yield Conflict(f"{key}.{template}", error.cause, error.fix)
        else:
            yield Conflict(f"data.{template}", error.cause, error.fix, (key,))
        source = source.model_copy(update={template: "checked"})  # a text that names no column


def _first_fault(source: Source, task: Task, found: Found, every_row: bool) -> DataError | None:
    """Returns the first fault in a source's first rows. Without `every_row`, a good row excuses the others."""
    parser = RecordParser(source, task)
    faults = []
    try:
        for record in kept_records(source, found, parser.wanted, among=ROWS_CHECKED):
            try:
                parser.parse(record)
                if not every_row:
                    return None
            except DataError as error:
                faults.append(error)
    except DataError as error:
        faults.append(error)
    return next(iter(faults), None)
