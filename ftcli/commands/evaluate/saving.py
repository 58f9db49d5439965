"""Saves an evaluation: its rows in the file that the user names, or else all of it in the run's folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftcli.commands.generate.tables import write_rows
from ftcli.commands.model_source import ModelSource
from ftcli.commands.saved_run import SavedRun
from ftcli.disk.kinds import Fingerprint, Kind
from ftcli.disk.manifest import writing_folder


def save(
    summary: Mapping[str, Any],
    rows: list[dict[str, Any]],
    source: ModelSource,
    made_from: Fingerprint,
    output: Path | None,
    summary_name: str = "summary.json",
) -> str | None:
    """Returns the file that the rows were written to. A model that has no run has no place for them but `output`."""
    source.require_unchanged()
    if output:
        write_rows(output, rows, list({name: None for row in rows for name in row}))
        return str(output)
    if not isinstance(source, SavedRun):
        return None
    with source.folder.writing():
        home = source.folder.new_evaluation()
        predictions = str(home / "predictions.jsonl") if rows else None
        document = json.dumps({**summary, "predictions": predictions}, indent=2)
        with writing_folder(home, Kind.EVALUATION, made_from=made_from) as partial_home:
            write_rows(partial_home / "predictions.jsonl", rows, [])
            (partial_home / summary_name).write_text(document + "\n", encoding="utf-8")
    return predictions
