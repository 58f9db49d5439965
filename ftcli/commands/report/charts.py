"""The geometry of a line chart. page.html draws it as SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

WIDTH = 440
HEIGHT = 220
LEFT = 66
RIGHT = 426
TOP = 10
BOTTOM = 196
_MOST_POINTS = 400
Point = tuple[float, float]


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
    x_ticks = _ticks(0, max(*xs, 1), least=1)
    y_ticks = _ticks(min(ys), max(ys))

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / max(*xs, 1), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    drawn = [one._replace(points=[(x(a), y(b)) for a, b in one.points]) for one in series]
    steps = [(x(tick), f"{tick:,.0f}") for tick in x_ticks if tick <= max(*xs, 1)]
    return Chart(name, drawn, steps, [(y(tick), f"{tick:.6g}") for tick in y_ticks], max(sizes))


def _averaged(points: Sequence[Point], size: int) -> list[Point]:
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], sum(value for _, value in run) / len(run)) for run in runs]


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Round values that enclose the range."""
    if high - low <= 1e-5 * abs(high):
        low = low - (abs(low) / 10 or 1)
        high = high + (abs(high) / 10 or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(least, next(unit * times for times in (1, 2, 5, 10) if (high - low) / (unit * times) <= 5))
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
