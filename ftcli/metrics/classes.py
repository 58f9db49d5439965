"""Measures a classifier: by accuracy, F1 and calibration, or for a number by error and correlation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, softmax
from scipy.stats import rankdata

from ftcli.data.example import Example
from ftcli.metrics.assessment import Assessment, Outputs
from ftcli.metrics.intervals import Scores, Tally
from ftcli.metrics.labels import (
    Labelled,
    by_class,
    calibration_bins,
    calibration_tally,
    class_figures,
    f1_tally,
)
from ftcli.recipe.trainers import Problem
from ftcli.trainers.classify import ClassLoss


def probabilities(problem: Problem, logits: NDArray[np.float32]) -> NDArray[np.float64]:
    """Returns each label's probability, [rows, labels]."""
    wide = logits.astype(np.float64)
    return np.asarray(softmax(wide, axis=1) if problem == Problem.SINGLE_LABEL else expit(wide))


def given_labels(problem: Problem, labels: Sequence[str], chances: NDArray[np.float64]) -> list[str]:
    """Returns a row's likeliest label, or else all those that are likelier than not."""
    indices = [chances.argmax()] if problem == Problem.SINGLE_LABEL else np.flatnonzero(chances > 0.5)
    return [labels[int(index)] for index in indices]


def assess_classes(loss: ClassLoss, rows: Sequence[Example], outputs: Outputs) -> Assessment:
    """Measures a classifier on the rows. A label that its head lacks counts as missed, and is not in the loss."""
    columns = [row.sequences[0].columns for row in rows]
    for row, of_row in zip(rows, columns, strict=True):
        loss.require_readable(row.source, of_row)
    logits = outputs(rows)
    rights = [list(of_row["labels"]) for of_row in columns]
    items = [
        {"source": row.source, "prompt": of_row["text"], "reference": ", ".join(of_row["labels"])}
        for row, of_row in zip(rows, columns, strict=True)
    ]
    scores = Scores(losses={"trainer": _loss_tally(loss, rows, logits)})
    if loss.problem == Problem.REGRESSION:
        scores |= _number_scores(loss.targets(rows).astype(np.float64), logits.astype(np.float64))
        return Assessment(scores, items, [f"{value:.6g}" for value in logits])

    chances = probabilities(loss.problem, logits)
    givens = [given_labels(loss.problem, loss.labels, of_row) for of_row in chances]
    is_right = [float(set(right) == set(given)) for right, given in zip(rights, givens, strict=True)]
    has_several = loss.problem == Problem.MULTI_LABEL
    scores |= Scores({"accuracy": is_right}, {"labels": f1_tally(list(zip(rights, givens, strict=True)), has_several)})
    details: dict[str, Any] = {}
    if has_several:
        claims = [list(zip(*pair, strict=True)) for pair in zip(chances, loss.targets(rows), strict=True)]
        details["classes"] = class_figures(rights, givens)
    else:
        claims = [[claim] for claim in zip(chances.max(1), is_right, strict=True)]
        pairs = [Labelled(right, given) for (right,), (given,) in zip(rights, givens, strict=True)]
        details["classes"], details["confusions"] = by_class(pairs)
        scores.columns["probability"] = chances.max(1).tolist()
    scores.over_questions["calibration"] = calibration_tally(claims)
    details["calibration"] = calibration_bins(claims)
    return Assessment(scores, items, [", ".join(given) for given in givens], details)


def _loss_tally(loss: ClassLoss, rows: Sequence[Example], logits: NDArray[np.float32]) -> Tally:
    has_loss = np.array([not loss.unknown(row.sequences[0].columns["labels"]) for row in rows])
    has_loss |= loss.problem == Problem.MULTI_LABEL  # its other labels still count
    kept = [rows[index] for index in np.flatnonzero(has_loss).tolist()]
    losses, counts = np.zeros((2, len(rows)))
    if kept:
        losses[has_loss] = loss.row_losses(torch.from_numpy(logits[has_loss]), kept).numpy()
        counts[has_loss] = loss.row_counts(kept)
    return Tally([{"loss": value} for value in losses.tolist()], counts.tolist())


def _number_scores(rights: NDArray[np.float64], givens: NDArray[np.float64]) -> Scores:
    errors = givens - rights
    squares = [{"square": value**2} for value in errors.tolist()]
    tallies = {
        "rmse": Tally(squares, [1] * len(errors), lambda means: {"rmse": math.sqrt(means["square"])}),
        "pearson": _correlation("pearson", rights, givens),
        "spearman": _correlation("spearman", rankdata(rights), rankdata(givens)),
    }
    return Scores({"mae": np.abs(errors).tolist()}, tallies)


def _correlation(name: str, first: NDArray[np.float64], second: NDArray[np.float64]) -> Tally:
    """Returns the tally of two columns' correlation. It is 0 if either is constant."""

    def report(means: dict[str, float]) -> dict[str, float]:
        variances = (means["xx"] - means["x"] ** 2) * (means["yy"] - means["y"] ** 2)
        covariance = means["xy"] - means["x"] * means["y"]
        return {name: covariance / math.sqrt(variances) if variances > 1e-24 else 0.0}

    pairs = zip((first - first.mean()).tolist(), (second - second.mean()).tolist(), strict=True)
    return Tally([{"x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y} for x, y in pairs], [1] * len(first), report)
