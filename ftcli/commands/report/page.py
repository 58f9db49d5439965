"""What the page shows of each run. It reads only the run folders, and they may be in use."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import markupsafe

from ftcli.commands.report import charts
from ftcli.data.inputs import input_files, is_among
from ftcli.disk.manifest import is_our_page, sealed
from ftcli.disk.staging import write_file
from ftcli.errors import InputError, first_line
from ftcli.recipe.load import flattened
from ftcli.runs.folder import RunFolder, json_lines, open_run
from ftcli.runs.history import History
from ftcli.runs.state import RunState

_ANSWERS = 8
_LAST = ("grad_norm", "learning_rate", "tokens_per_second")
_UNCHARTED = ("split", "step", "seconds", "scored_tokens", "computed_tokens", "perplexity", "on_policy")


@dataclass(frozen=True)
class Run:
    """All that the page shows of one run."""

    name: str
    state: RunState
    keys: dict[str, Any]
    history: History
    evaluation: dict[str, Any] | None  # the latest of `ftcli evaluate`
    predictions: list[dict[str, Any]]
    samples: list[dict[str, Any]]


def write_page(paths: Sequence[Path], output: Path | None, overwrite: bool) -> Path:
    """Writes the page for these runs, and returns where."""
    opened = list({folder.path.resolve(): (folder, state) for folder, state in map(open_run, paths)}.values())
    output = output or (opened[0][0].report if len(opened) == 1 else Path("report.html"))
    names = [folder.path.resolve().name for folder, _ in opened]
    names = names if len(set(names)) == len(names) else [str(folder.path) for folder, _ in opened]
    runs = [_read(name, *one) for name, one in zip(names, opened, strict=True)]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    html = environment.get_template("page.html").render(runs=runs, charts=_charts(runs), keys=_keys(runs), box=charts)
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output: {output} is not a name for a page.\n  End it with .html.")
    if any(is_among(output, input_files(state.identity.recipe)) for _, state in opened):
        raise InputError(f"--output: {output} is one of the run's inputs.\n  Choose another file.")
    try:
        if output.is_dir() or (output.exists() and not overwrite and not is_our_page(output)):
            cause = f"{output} exists, and is not an earlier report as ftcli wrote it."
            raise InputError(f"{cause}\n  Give --output, or pass --overwrite.")
        write_file(output.resolve(), sealed(html.encode(errors="backslashreplace").decode()))
    except OSError as error:
        raise InputError(f"Cannot write {output}: {first_line(error)}.\n  Give another file with --output.") from error
    return output


def renew_page(folder: RunFolder) -> None:
    """After the run has changed: writes its report.html again, if it has one that is of this run alone."""
    with suppress(OSError, InputError):  # the command itself has succeeded
        title = f"<title>{markupsafe.escape(folder.path.resolve().name)}</title>"
        if is_our_page(folder.report) and title in folder.report.read_text(encoding="utf-8"):
            write_page([folder.path], None, overwrite=False)


def _read(name: str, folder: RunFolder, state: RunState) -> Run:
    recipe = state.identity.recipe
    evaluation = None
    predictions = []
    for number in [n for n in folder.evaluation_numbers() if (folder.evaluations / f"{n}/summary.json").exists()][-1:]:
        evaluation = json.loads((folder.evaluations / f"{number}/summary.json").read_bytes())
        predictions = json_lines(folder.evaluations / f"{number}/predictions.jsonl")
    predictions = [row for row in predictions if "prompt" in row]  # a reward model has only scores
    shown = predictions[:: max(1, len(predictions) // _ANSWERS)][:_ANSWERS]
    history = History(recipe.trainer, folder.metrics())
    return Run(name, state, flattened(recipe), history, evaluation, _trimmed(shown), folder.samples()[-_ANSWERS:])


def _trimmed(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without the first lines that all the prompts share, which are mostly the system message."""
    start = os.path.commonprefix([row["prompt"].rstrip() for row in rows]).rfind("\n") + 1  # noqa: RUF071
    return [row | {"prompt": "… " + row["prompt"][start:]} for row in rows] if start and len(rows) > 1 else rows


def _charts(runs: list[Run]) -> list[charts.Chart]:
    curves: dict[str, dict[tuple[int, str], list[charts.Point]]] = defaultdict(lambda: defaultdict(list))
    for number, run in enumerate(runs):
        for line in run.history.lines:
            speed = {"tokens_per_second": line["computed_tokens"] / line["seconds"]} if line.get("seconds") else {}
            for name, value in (line | speed).items():
                if name not in _UNCHARTED:
                    curves[name][number, line["split"]].append((line["step"], value))
    names = sorted(curves, key=lambda name: (name != "loss", name in _LAST))
    return [charts.chart(n, [charts.Series(*key, points) for key, points in curves[n].items()]) for n in names]


def _keys(runs: list[Run]) -> dict[str, list[str]]:
    """Of several runs, the keys that differ; of one, all that are set."""
    every = {key: [run.keys.get(key) for run in runs] for run in runs for key in run.keys if key != "output_dir"}
    return {
        key: [value if isinstance(value, str) else "" if value is None else json.dumps(value) for value in values]
        for key, values in every.items()
        if any(value != values[0] for value in values) or (len(runs) == 1 and values[0] not in (None, []))
    }
