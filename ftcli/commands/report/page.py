"""Gathers what the page shows of each run, with the geometry of its charts, which page.html draws as SVG.

It reads only the run folders, and they may be in use.
"""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import markupsafe

from ftcli.commands.report.answers import Listing, Matrix, confusion_matrix, listings, thumbnail, with_whole_rollout
from ftcli.data.inputs import input_files, is_among
from ftcli.disk.manifest import is_our_page, sealed
from ftcli.disk.staging import write_file
from ftcli.errors import InputError, first_line
from ftcli.optim.rate_race import Contender
from ftcli.recipe.load import flattened
from ftcli.recipe.locations import relocated
from ftcli.results import Sweep
from ftcli.runs.advice import advice_on
from ftcli.runs.evaluations import UNCHECKED, saved_evaluations
from ftcli.runs.folder import RunFolder, json_lines, open_run
from ftcli.runs.history import History
from ftcli.runs.state import RunState

# A chart's size and the edges of its plot, in pixels.
WIDTH = 440
HEIGHT = 220
LEFT = 66
RIGHT = 426
TOP = 10
BOTTOM = 196
_MAX_POINTS = 400
Point = tuple[float, float]
_SAMPLES = 8
_RACE_STEPS_IN_A_POINT = 4
_LAST = ("grad_norm", "learning_rate", "tokens_per_second", "matrix_share", "idle_share")
_UNCHARTED = ("split", "step", "seconds", "scored_tokens", "computed_tokens", "perplexity", "on_policy")


class Series(NamedTuple):
    """A series is the curve of a metric in one run, in training or in evaluation."""

    run: int
    split: str
    points: Sequence[Point]


class Chart(NamedTuple):
    """A chart holds a metric's curves and axes, ready to draw."""

    name: str
    series: list[Series]  # in pixels
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    averaged: int  # the most steps that one point stands for


def chart(name: str, series: Sequence[Series]) -> Chart:
    """Returns the chart of a metric, with its curves scaled to pixels. A long curve is averaged down first."""
    sizes = [math.ceil(len(curve.points) / _MAX_POINTS) for curve in series]
    series = [curve._replace(points=_averaged(curve.points, size)) for curve, size in zip(series, sizes, strict=True)]
    xs, ys = zip(*(point for curve in series for point in curve.points), strict=True)
    last_step = max(*xs, 1)
    x_ticks = _ticks(0, last_step, min_step=1)
    y_ticks = _ticks(min(ys), max(ys))

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    drawn = [curve._replace(points=[(x(a), y(b)) for a, b in curve.points]) for curve in series]
    steps = [(x(tick), f"{tick:,.0f}") for tick in x_ticks if tick <= last_step]
    return Chart(name, drawn, steps, [(y(tick), f"{tick:.6g}") for tick in y_ticks], max(sizes))


def _averaged(points: Sequence[Point], size: int) -> list[Point]:
    """Replaces each `size` points with their mean, at the step of the last."""
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], sum(value for _, value in group) / len(group)) for group in groups]


def _ticks(low: float, high: float, min_step: float = 0) -> list[float]:
    """Returns a few evenly spaced, round values that enclose the range."""
    if high - low <= 1e-5 * abs(high):  # a flat curve
        low -= abs(low) / 10 or 1
        high += abs(high) / 10 or 1
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(min_step, next(unit * times for times in (1, 2, 5, 10) if (high - low) / (unit * times) <= 5))
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


@dataclass(frozen=True)
class Run:
    """This holds all that the page shows of a run."""

    name: str
    state: RunState
    keys: dict[str, Any]
    history: History
    samples: list[dict[str, Any]]
    evaluation: dict[str, Any] | None = None  # the first of `saved_evaluations`
    caveat: str | None = None  # to show with it
    answers: Sequence[Listing] = ()
    matrix: Matrix | None = None

    @property
    def advice(self) -> list[str]:
        return advice_on(self.state, self.history)

    @property
    def contenders(self) -> list[Contender]:
        """Returns the contenders of any race of learning rates, from the lowest rate up."""
        race = self.state.rate_race
        return sorted(race.contenders, key=attrgetter("rate")) if race else []

    @property
    def race_chart(self) -> Chart | None:
        """Returns the chart of the contenders' losses. A series' `run` is its place among the contenders."""
        series = [
            Series(place, "train", _averaged(list(enumerate(contender.losses, 1)), _RACE_STEPS_IN_A_POINT))
            for place, contender in enumerate(self.contenders)
            if contender.losses
        ]
        if not series:
            return None
        drawn = chart("loss on new rows", series)
        return drawn._replace(averaged=drawn.averaged * _RACE_STEPS_IN_A_POINT)


def write_page(paths: Sequence[Path], output: Path | None, overwrite: bool, sweep: Sweep | None = None) -> Path:
    """Writes the HTML report of these runs, and returns its path. A `sweep`'s ranking comes first on the page."""
    by_path = {folder.path.resolve(): (folder, state) for folder, state in map(open_run, paths)}  # each run once
    opened = list(by_path.values())
    if output is None:
        output = opened[0][0].report if len(opened) == 1 else Path("report.html")
    names = [folder.path.resolve().name for folder, _ in opened]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder, _ in opened]
    runs = [_read(name, folder, state) for name, (folder, state) in zip(names, opened, strict=True)]
    html = _render(runs, sweep)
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


def _render(runs: list[Run], sweep: Sweep | None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["thumbnail"] = thumbnail
    box = {"WIDTH": WIDTH, "HEIGHT": HEIGHT, "LEFT": LEFT, "RIGHT": RIGHT}
    page = environment.get_template("page.html")
    return page.render(runs=runs, charts=_charts(runs), keys=_keys(runs), box=box, sweep=sweep)


def renew_page(folder: RunFolder) -> None:
    """Writes a run's report.html again after the run has changed, if it has a report of this run alone."""
    with suppress(OSError, InputError):  # the command itself has succeeded
        title = f"<title>{markupsafe.escape(folder.path.resolve().name)}</title>"
        if is_our_page(folder.report) and title in folder.report.read_text(encoding="utf-8"):
            write_page([folder.path], None, overwrite=False)


def _read(name: str, folder: RunFolder, state: RunState) -> Run:
    """Reads all that the page shows of a run from its folder."""
    recipe = state.identity.recipe
    history = History(recipe.trainer, folder.metrics())
    samples = [with_whole_rollout(sample, "completion") for sample in folder.samples()[-_SAMPLES:]]
    run = Run(name, state, flattened(recipe), history, samples)
    saved = next(iter(saved_evaluations(folder)), None)
    if saved is None:
        return run
    caveat = saved.flaw
    if not caveat and saved.is_unchecked:
        caveat = UNCHECKED
    answers = listings(json_lines(saved.folder / "predictions.jsonl"), saved.summary)
    return replace(
        run, evaluation=saved.summary, caveat=caveat, answers=answers, matrix=confusion_matrix(saved.summary)
    )


def _charts(runs: list[Run]) -> list[Chart]:
    """Returns a chart for each metric that any run logged, with the loss first."""
    curves: dict[str, dict[tuple[int, str], list[Point]]] = defaultdict(lambda: defaultdict(list))
    for number, run in enumerate(runs):
        for line in run.history.lines:
            values = dict(line)
            if line.get("seconds"):
                values["tokens_per_second"] = line["computed_tokens"] / line["seconds"]
            for name, value in values.items():
                if name not in _UNCHARTED:
                    curves[name][number, line["split"]].append((line["step"], value))
    names = sorted(curves, key=lambda name: (name != "loss", name in _LAST))
    return [chart(name, [Series(*key, points) for key, points in curves[name].items()]) for name in names]


def _keys(runs: list[Run]) -> dict[str, list[str]]:
    """Returns each run's value of the recipe's keys that differ, or for a single run of all that are set."""
    every = {key: [run.keys.get(key) for run in runs] for run in runs for key in run.keys if key != "output_dir"}
    shown = {}
    for key, values in every.items():
        differs = any(value != values[0] for value in values)
        if differs or (len(runs) == 1 and values[0] not in (None, [])):
            shown[key] = list(map(_cell, values))
    return shown


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)
