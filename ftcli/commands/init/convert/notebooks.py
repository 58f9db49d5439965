"""Gets the Python out of a script or a Jupyter notebook, without IPython's magics and shell commands."""

import ast
import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from ftcli.commands.init.convert.ledger import read_script
from ftcli.errors import InputError, first_line

_MAGIC = re.compile(r"^([ \t]*)(\w+ *= *)?[!%](?:.*\\\n)*.*", re.MULTILINE)
_PYTHON_CELLS = ("%%capture", "%%time")


def cells(path: Path) -> Iterator[tuple[str, str]]:
    """Yields the words that place a line, and the code, for a script or for each of a notebook's cells of Python."""
    text = read_script(path)
    if path.suffix.lower() != ".ipynb":
        yield "line", text
        return
    try:
        listed = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(text)["cells"]]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a notebook: {first_line(error)}.\n  Save it again from Jupyter.") from error
    for number, (kind, code) in enumerate(listed, 1):
        if kind == "code" and (code.lstrip().startswith(_PYTHON_CELLS) or not code.lstrip().startswith("%%")):
            yield f"cell {number}, line", code


def parse_cell(code: str) -> list[ast.stmt]:
    """Parses Python. If that fails, it may have IPython's magics and shell commands, which are left out."""

    def without_magic(found: re.Match[str]) -> str:
        return f"{found[1]}{found[2] or ''}..." + "\n" * found[0].count("\n")

    try:
        return ast.parse(code).body
    except SyntaxError:
        return ast.parse(textwrap.dedent(_MAGIC.sub(without_magic, code))).body
