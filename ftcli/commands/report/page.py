"""What the page shows of each run, with the geometry of its charts, which page.html draws as SVG.

It reads only the run folders, and they may be in use.
"""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import markupsafe

from ftcli.commands.report.answers import Listing, Matrix, confusion_matrix, listings, thumbnail, with_whole_rollout
from ftcli.data.inputs import input_files, is_among
from ftcli.disk.manifest import is_our_page, sealed
from ftcli.disk.staging import write_file
from ftcli.errors import InputError, first_line
from ftcli.recipe.load import flattened
from ftcli.recipe.locations import relocated
from ftcli.results import Sweep
from ftcli.runs.evaluations import UNCHECKED, saved_evaluations
from ftcli.runs.folder import RunFolder, json_lines, open_run
from ftcli.runs.history import History
from ftcli.runs.state import RunState

WIDTH = 440
HEIGHT = 220
LEFT = 66
RIGHT = 426
TOP = 10
BOTTOM = 196
_MOST_POINTS = 400
Point = tuple[float, float]
_SAMPLES = 8
_LAST = ("grad_norm", "learning_rate", "tokens_per_second")
_UNCHARTED = ("split", "step", "seconds", "scored_tokens", "computed_tokens", "perplexity", "on_policy")


class Series(NamedTuple):
    """One curve: a metric of one run, in training or in evaluation."""

    run: int
    split: str
    points: Sequence[Point]


class Chart(NamedTuple):
    """One metric's curves and axes, ready to draw."""

    name: str
    series: list[Series]  # in pixels
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    averaged: int  # the most steps that one point stands for


def chart(name: str, series: Sequence[Series]) -> Chart:
    """Scales the curves to pixels. A long one is averaged down first."""
    sizes = [math.ceil(len(one.points) / _MOST_POINTS) for one in series]
    series = [one._replace(points=_averaged(one.points, size)) for one, size in zip(series, sizes, strict=True)]
    xs, ys = zip(*(point for one in series for point in one.points), strict=True)
    last_step = max(*xs, 1)
    x_ticks = _ticks(0, last_step, least=1)
    y_ticks = _ticks(min(ys), max(ys))

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    drawn = [one._replace(points=[(x(a), y(b)) for a, b in one.points]) for one in series]
    steps = [(x(tick), f"{tick:,.0f}") for tick in x_ticks if tick <= last_step]
    return Chart(name, drawn, steps, [(y(tick), f"{tick:.6g}") for tick in y_ticks], max(sizes))


def _averaged(points: Sequence[Point], size: int) -> list[Point]:
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], sum(value for _, value in run) / len(run)) for run in runs]


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Round values that enclose the range."""
    if high - low <= 1e-5 * abs(high):
        low -= abs(low) / 10 or 1
        high += abs(high) / 10 or 1
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(least, next(unit * times for times in (1, 2, 5, 10) if (high - low) / (unit * times) <= 5))
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


@dataclass(frozen=True)
class Run:
    """All that the page shows of one run."""

    name: str
    state: RunState
    keys: dict[str, Any]
    history: History
    evaluation: dict[str, Any] | None  # the first of `saved_evaluations`
    caveat: str | None  # to show with it
    answers: list[Listing]
    matrix: Matrix | None
    samples: list[dict[str, Any]]


def write_page(paths: Sequence[Path], output: Path | None, overwrite: bool, sweep: Sweep | None = None) -> Path:
    """Writes the page for these runs, and returns where. They may be a sweep's, whose ranking then comes first."""
    opened = list({folder.path.resolve(): (folder, state) for folder, state in map(open_run, paths)}.values())
    output = output or (opened[0][0].report if len(opened) == 1 else Path("report.html"))
    names = [folder.path.resolve().name for folder, _ in opened]
    names = names if len(set(names)) == len(names) else [str(folder.path) for folder, _ in opened]
    runs = [_read(name, *one) for name, one in zip(names, opened, strict=True)]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["thumbnail"] = thumbnail
    box = {"WIDTH": WIDTH, "HEIGHT": HEIGHT, "LEFT": LEFT, "RIGHT": RIGHT}
    page = environment.get_template("page.html")
    html = page.render(runs=runs, charts=_charts(runs), keys=_keys(runs), box=box, sweep=sweep)
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output: {output} is not a name for a page.\n  End it with .html.")
    if any(is_among(output, input_files(relocated(state.identity.recipe, run.path))) for run, state in opened):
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
    saved = next(iter(saved_evaluations(folder)), None)
    evaluation = saved.summary if saved else None
    predictions = json_lines(saved.folder / "predictions.jsonl") if saved else []
    caveat = saved and (saved.flaw or (UNCHECKED if saved.is_unchecked else None))
    answers = listings(predictions, evaluation) if evaluation else []
    matrix = confusion_matrix(evaluation) if evaluation else None
    history = History(recipe.trainer, folder.metrics())
    samples = [with_whole_rollout(one, "completion", "messages") for one in folder.samples()[-_SAMPLES:]]
    return Run(name, state, flattened(recipe), history, evaluation, caveat, answers, matrix, samples)


def _charts(runs: list[Run]) -> list[Chart]:
    curves: dict[str, dict[tuple[int, str], list[Point]]] = defaultdict(lambda: defaultdict(list))
    for number, run in enumerate(runs):
        for line in run.history.lines:
            speed = {"tokens_per_second": line["computed_tokens"] / line["seconds"]} if line.get("seconds") else {}
            for name, value in (line | speed).items():
                if name not in _UNCHARTED:
                    curves[name][number, line["split"]].append((line["step"], value))
    names = sorted(curves, key=lambda name: (name != "loss", name in _LAST))
    return [chart(n, [Series(*key, points) for key, points in curves[n].items()]) for n in names]


def _keys(runs: list[Run]) -> dict[str, list[str]]:
    """Of several runs, the keys that differ; of one, all that are set."""
    every = {key: [run.keys.get(key) for run in runs] for run in runs for key in run.keys if key != "output_dir"}
    return {
        key: [value if isinstance(value, str) else "" if value is None else json.dumps(value) for value in values]
        for key, values in every.items()
        if any(value != values[0] for value in values) or (len(runs) == 1 and values[0] not in (None, []))
    }
