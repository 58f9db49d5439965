"""What `validate` can say about the data at once: the files exist, and their first rows fit the recipe."""

from collections.abc import Iterator
from itertools import islice

from ftcli.data.conversation import read_conversations
from ftcli.data.readers import DataError
from ftcli.recipe.conflicts import Conflict
from ftcli.recipe.schema import Data, Recipe, Source
from ftcli.recipe.template import columns

ROWS_CHECKED = 100
_TEMPLATES = ("system", "prompt", "completion")


def check_files(recipe: Recipe) -> Iterator[Conflict]:
    for name, source in (("train", recipe.data.train), ("eval", recipe.data.eval)):
        if isinstance(source, Source):
            yield from _check(f"data.{name}", source, recipe.data)


def _check(key: str, source: Source, data: Data) -> Iterator[Conflict]:
    """A missing column is blamed on the template that names it, and the other templates are still checked."""
    depends_on = (key, *(f"data.{name}" for name in (*_TEMPLATES, "messages"))) if source.path.is_file() else ()
    while True:
        try:
            list(islice(read_conversations(source, data), ROWS_CHECKED))
            return
        except DataError as error:
            blamed = [name for name in _TEMPLATES if error.column in columns(getattr(data, name) or "")]
            if not blamed:
                yield Conflict(key, error.cause, error.fix, depends_on)
                return
            yield Conflict(f"data.{blamed[0]}", error.cause, error.fix, (key,))
            data = data.model_copy(update={blamed[0]: "checked"})
