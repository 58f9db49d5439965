"""Defines what is found by measuring a head on rows. classes.py and retrieval.py do the measuring."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftcli.data.example import Example
from ftcli.errors import NotFiniteError
from ftcli.metrics.intervals import Scores
from ftcli.metrics.task import in_parts
from ftcli.observer import Observer
from ftcli.training.trainer import Measure

Outputs = Callable[[Sequence[Example]], NDArray[np.float32]]  # gives a head's outputs for each sequence
_AT_ONCE = 1024  # examples, between reports of progress. They are sorted by length, so many pad little


@dataclass(frozen=True)
class Assessment:
    """A head's metrics on some rows, with what it gave for each item. An item is a row, or a query."""

    scores: Scores
    items: list[dict[str, str]]  # each with its source, prompt and reference
    answers: list[str]  # for each item: the labels, the number or the first passage, as text
    details: dict[str, Any] = field(default_factory=dict)  # further fields of `evaluate`'s result


Assess = Callable[[Sequence[Example], Outputs], Assessment]


def outputs_of(model: Measure, what: str, observer: Observer) -> Outputs:
    """Returns what computes the model's outputs, with progress that `what` labels. It raises if one is not finite."""

    def outputs(examples: Sequence[Example]) -> NDArray[np.float32]:
        parts = in_parts(len(examples), what, observer, _AT_ONCE)
        values = np.concatenate([model.totals([examples[index] for index in part]) for part in parts])
        is_finite = np.isfinite(values).reshape(len(values), -1).all(1)
        if not is_finite.all():
            sources = [example.source for example in examples for _ in example.sequences]
            cause = f"The model's output is not finite on {sources[int(is_finite.argmin())]}."
            raise NotFiniteError(f"{cause}\n  Use bf16 or fp32, or lower optimizer.learning_rate.")
        return values

    return outputs
