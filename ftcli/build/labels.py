"""Finds a classifier's problem, labels and class weights from its rows, and checks that the rows suit a head."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

from ftcli.data.cache.splits import Split
from ftcli.data.labels import number_in
from ftcli.errors import InputError, did_you_mean, listing
from ftcli.model.base import ModelInfo, with_classes
from ftcli.model.heads import Classifier
from ftcli.recipe.conflicts import CLASS_KEYS
from ftcli.recipe.trainers import CLASS_METRICS, Classify, Problem
from ftcli.trainers.classify import ClassLoss

_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_NUMBERS_WITH_COMMA = re.compile(r"-?\d+(, ?[\d.]+)+")
_LARGE_TARGET = 20  # a new head starts near 0, and takes long to get further


@dataclass(frozen=True)
class LabelCounts:
    """How often a split has each label."""

    rows: int
    counts: Counter[str]
    first_places: dict[str, str]  # by label
    has_lists: bool  # some row has several labels, or none

    @classmethod
    def of(cls, split: Split) -> "LabelCounts":
        """Counts the labels of a split's rows."""
        counts = Counter[str]()
        first_places: dict[str, str] = {}
        has_lists = False
        for row, (columns,) in split.sequence_columns():
            labels = columns["labels"]
            counts.update(labels)
            first_places |= {label: split.place(row) for label in labels if counts[label] == 1}
            has_lists = has_lists or len(labels) != 1
        return cls(len(split), counts, first_places, has_lists)

    def listed(self, labels: list[str]) -> str:
        """Lists the first few of these labels, each with the place of its first row."""
        return listing([f"{label} ({self.first_places[label]})" for label in labels], 3)


def with_labels_of(train: Split, base: ModelInfo, options: Classify) -> tuple[ModelInfo, Classify]:
    """Returns the base with a head for the training rows, and the options with every `auto` and null written out."""
    seen = LabelCounts.of(train)
    problem = _problem(seen, options)
    labels = [] if problem == Problem.REGRESSION else options.labels or _sorted_labels(seen, problem)
    _require_keys_suit(options, problem, labels)
    base = with_classes(base, problem, labels)
    assert isinstance(base.head, Classifier)
    weights = _balanced(seen, problem) if options.class_weights == "balanced" else options.class_weights
    changes = {"problem": problem, "labels": list(base.head.labels) or None, "class_weights": weights}
    options = options.model_copy(update=changes)
    loss = class_loss(base, options)
    for row, (columns,) in train.sequence_columns():
        loss.require_trainable(train.place(row), columns)
    return base, options


def class_loss(base: ModelInfo, options: Classify) -> ClassLoss:
    """Returns the objective for the base's head."""
    head = base.head
    assert isinstance(head, Classifier) and head.problem is not None
    weights = options.class_weights if isinstance(options.class_weights, Mapping) else {}
    return ClassLoss(head.problem, head.labels, weights, options.label_smoothing)


def _problem(seen: LabelCounts, options: Classify) -> Problem:
    if options.problem == Problem.MULTI_LABEL and not seen.has_lists:
        for label in seen.counts:
            if _SEPARATOR.search(label):
                cause = f"trainer.problem: multi_label would take {seen.listed([label])} for one label."
                raise InputError(f"{cause}\n  Set data.label_separator, or write each row's labels as a list.")
    if options.problem != Problem.AUTO:
        return options.problem
    if seen.has_lists:
        return Problem.MULTI_LABEL
    if not options.labels:
        _require_single_labels(seen)
    numbers = list(map(number_in, seen.counts))
    has_fractions = any(number is not None and not number.is_integer() for number in numbers)
    are_mostly_numbers = numbers.count(None) < len(numbers) / 2  # so that a stray word is a bad row, and no class
    return Problem.REGRESSION if has_fractions and are_mostly_numbers and not options.labels else Problem.SINGLE_LABEL


def _require_single_labels(seen: LabelCounts) -> None:
    """Raises for a label that looks like a number with a decimal comma, or like several labels."""
    as_classes = "or for classes, set trainer.problem to single_label"
    for label in seen.counts:
        if _NUMBERS_WITH_COMMA.fullmatch(label):
            cause = f"trainer.problem: the label {seen.listed([label])} may be a number, or several labels."
            raise InputError(f"{cause}\n  Write numbers as 1234.5, or set data.label_separator; {as_classes}.")
        if _joins(label, seen.counts):
            cause = f"trainer.problem: {seen.listed([label])} may be one label, or several."
            raise InputError(f"{cause}\n  Set data.label_separator; {as_classes}.")


def _joins(label: str, known: Collection[str]) -> bool:
    """Returns whether a label has a separator, and one of its parts is a known label."""
    parts = _SEPARATOR.split(label)
    return len(parts) > 1 and any(part in known for part in parts)


def _sorted_labels(seen: LabelCounts, problem: Problem) -> list[str]:
    """Returns the labels in alphabetical order, or numbers by their size. It raises if they cannot be classes."""
    labels = sorted(seen.counts, key=lambda label: (number_in(label) or 0, label))
    if len(labels) < 2:
        cause = f"The training rows have {f'only the label {labels[0]}' if labels else 'no labels'}."
        raise InputError(f"{cause}\n  Check data.label. For a stream, list all the labels in trainer.labels.")
    spellings: dict[str, str] = {}
    for label in labels:
        first = spellings.setdefault(label.casefold(), label)
        if first != label:
            cause = f"The labels {seen.listed([first, label])} differ only in case."
            raise InputError(f"{cause}\n  Give them one spelling with data.map, or list every class in trainer.labels.")
    if problem == Problem.SINGLE_LABEL and len(labels) > max(20, seen.rows / 2):
        cause = f"{seen.rows:,} training rows have {len(labels):,} different labels, so most labels have one row."
        raise InputError(f"{cause}\n  Check data.label. For a quantity, set trainer.problem to regression.")
    return labels


def _require_keys_suit(options: Classify, problem: Problem, labels: list[str]) -> None:
    for key in CLASS_KEYS if problem == Problem.REGRESSION else ():
        if getattr(options, key):
            cause = f"trainer.{key} has no effect: the labels are fractions, so the problem is regression."
            raise InputError(f"{cause}\n  Remove the key, or set trainer.problem to single_label.")
    for label in options.class_weights if isinstance(options.class_weights, Mapping) else ():
        if label not in labels:
            fix = did_you_mean(label, labels) or f"They are {listing(labels)}."
            raise InputError(f"trainer.class_weights: {label} is not a label.\n  {fix}")
    metrics = CLASS_METRICS[problem]
    if options.keep_best not in (None, *metrics):
        cause = f"trainer.keep_best: {problem} has no {options.keep_best}."
        raise InputError(f"{cause}\n  Write one of {', '.join(metrics)}.")


def _balanced(seen: LabelCounts, problem: Problem) -> dict[str, float]:
    """Returns weights under which all labels count alike; or each of several as much as the rows that lack it."""
    if problem == Problem.SINGLE_LABEL:
        return {label: seen.rows / (len(seen.counts) * count) for label, count in sorted(seen.counts.items())}
    return {label: max(1, seen.rows - count) / count for label, count in sorted(seen.counts.items())}


def label_warnings(base: ModelInfo, options: Classify, train: Split, evaluation: Split | None) -> Iterator[str]:
    """Yields what the user should know of the labels before training on them."""
    loss = class_loss(base, options)
    seen = LabelCounts.of(train)
    if evaluation is not None:
        require_texts_as_trained(train.data_formats, evaluation)
    if base.replaces_head:
        yield "base_model is a classifier of other labels, so its output layer is reinitialised"
    if loss.problem == Problem.REGRESSION:
        size = fmean(abs(float(label)) for label in seen.counts.elements())
        if size > _LARGE_TARGET and base.lacks_head:
            yield (
                f"The numbers to predict are about {size:,.0f} in size, but a new head starts near 0. "
                "Scale them to a size of about 1"
            )
        return
    single = [label for label, count in seen.counts.items() if count == 1]
    if single and not train.is_sample:
        yield f"These classes have one training row each, which is too few to learn from: {seen.listed(single)}"
    if evaluation is not None:
        yield from unknown_label_warnings(loss, evaluation)
    unused = [label for label in loss.labels if label not in seen.counts]
    if unused and not train.is_sample:
        yield f"No training row has these labels, so the model learns never to give them: {listing(unused)}"


def require_texts_as_trained(trained_formats: Collection[str], evaluation: Split) -> None:
    """Raises if the evaluation rows have pairs where training had single texts, or the other way round."""
    others = set(evaluation.data_formats) - set(trained_formats)
    if trained_formats and others:
        trained = listing(sorted(trained_formats))
        cause = f"The evaluation rows are {listing(sorted(others))}, and the training rows are {trained}."
        raise InputError(f"{cause}\n  Give rows of the same kind. data.second_text names a pair's second text.")


def unknown_label_warnings(loss: ClassLoss, evaluation: Split) -> Iterator[str]:
    """Yields a warning if evaluation rows have labels that the head lacks. It raises if they have no others."""
    seen = LabelCounts.of(evaluation)
    unknown = loss.unknown(list(seen.counts))
    joined = [label for label in unknown if _joins(label, loss.labels)]
    if joined and loss.problem == Problem.MULTI_LABEL:
        cause = f"The evaluation rows have {seen.listed(joined[:1])}, which would be taken for one label."
        raise InputError(f"{cause}\n  Give the rows a label_separator, as in {{path: ..., label_separator: ','}}.")
    if unknown and len(unknown) == len(seen.counts):
        cause = (
            f"The evaluation rows have {seen.listed(unknown)}, and the model's labels are {listing(list(loss.labels))}."
        )
        raise InputError(f"{cause}\n  Give rows with the same labels, or rename them with data.map.")
    if unknown:
        yield f"These labels occur only in evaluation, so they count as missed: {seen.listed(unknown)}"


def require_both_kinds_of_passage(train: Split) -> None:
    """Raises if a reranker's rows have only positive passages, or only negative passages."""
    grades = set[float]()
    for _, of_passages in train.sequence_columns():
        grades.update(columns["relevance"] for columns in of_passages)
        if len(grades) > 1:
            return
    if grades == {0}:
        raise InputError("No training query has a positive passage.\n  Check data.label.")
    fix = "Add them, and name their column in data.negative; or set trainer.type to embed, which needs none."
    raise InputError(f"rerank needs negative passages, and every passage is a positive.\n  {fix}")
