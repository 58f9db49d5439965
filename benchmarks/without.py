"""Runs ftcli with some optimizations switched off, so that the gain of each can be measured.

python -m benchmarks.without cascade,fused_layers train recipe.yaml
"""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from ftcli.build.forward import optimization_table
from ftcli.cli.app import app
from ftcli.forward.verify import Optimization


@contextmanager
def without(names: Collection[str]) -> Iterator[None]:
    """Blocks these entries of the table of optimizations in this process, and so all that require them."""

    def table(extensions: Any) -> list[Optimization]:
        entries = {entry.name: entry for entry in optimization_table(extensions)}
        for name in names:
            entries[name] = replace(entries[name], blocker=lambda run: "it is being measured")
        return list(entries.values())

    with patch("ftcli.build.runner.optimization_table", table):
        yield


if __name__ == "__main__":
    with without(sys.argv[1].split(",")):
        app(sys.argv[2:])
