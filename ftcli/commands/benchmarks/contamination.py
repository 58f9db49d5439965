"""Finds the benchmarks' items that are in a tuned model's training data, under any prompt template."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ftcli.commands.benchmarks.harness import Outcome
from ftcli.commands.benchmarks.suite import Suite
from ftcli.commands.evaluate.eval_set import training_data
from ftcli.commands.model_source import Model
from ftcli.data.cache.overlap import RUN, Quotations, runs_in, without_common, words_of
from ftcli.errors import listing
from ftcli.observer import Observer

Place = tuple[str, int]  # a task, and an item's number in it
_TELLING = 2 * RUN  # words. A shorter question, such as "Which of these is true?", is known only with its choices
_ROWS_BETWEEN_REPORTS = 1000


class Contamination(NamedTuple):
    """Says which items the models were trained on."""

    trained: dict[str, set[Place] | None]  # by tuned model; None if its training data cannot be read
    unchecked: set[Place]  # which have too few words of their own


def find_contamination(
    models: Sequence[tuple[str, Model]], suite: Suite, outcome: Outcome, observer: Observer
) -> Contamination:
    """Looks for the scored items in each tuned model's training rows, and warns of what it finds or cannot check."""
    tuned = [(name, model) for name, model in models if model.is_tuned or model.stored.lacks_its_run]
    if not tuned:
        return Contamination({}, set())
    runs: dict[Place, set[int]] = {}
    for name, task in suite.tasks.items():
        items = outcome.items_of(name)
        own_runs = without_common([_own_runs(task, item["doc"]) for item in items])
        runs.update(zip([(name, item["doc_id"]) for item in items], own_runs, strict=True))
    places = list(runs)
    quotations = Quotations(list(runs.values()))
    trained: dict[str, set[Place] | None] = {}
    for name, model in tuned:
        numbers = _quoted_in_training(model, quotations, observer)
        if numbers is None:
            observer.warn(
                f"The training data of {name} cannot be read, so it was not checked for the benchmark's items"
            )
            trained[name] = None
            continue
        trained[name] = {places[number] for number in numbers}
        if numbers:
            tasks = listing(sorted({places[number][0] for number in numbers}), 3)
            observer.warn(f"{len(numbers):,} of {len(places):,} items are in the training data of {name}, from {tasks}")
    return Contamination(trained, {place for place in places if not runs[place]})


def _quoted_in_training(model: Model, quotations: Quotations, observer: Observer) -> set[int] | None:
    """Returns the numbers of the items that the model's training rows quote, or None if those cannot be read."""
    data = training_data(model, observer)
    if data is None:
        return None
    found: set[int] = set()
    try:
        for split in filter(None, (data.preview, data.expert)):
            for row, example in enumerate(split):
                if row % _ROWS_BETWEEN_REPORTS == 0:
                    observer.progress("Looking for the items in the training data", row, row / len(split))
                for sequence in example.sequences:
                    found.update(quotations.within(model.merger.tokens.decode(sequence.ids.tolist())))
    finally:
        observer.progress_done()
    return found


def _own_runs(task: Any, doc: Mapping[str, Any]) -> set[int]:
    """Returns the runs of words that an item gives to its prompt, without the task's template around them.

    Those are in the item's fields that the prompt shows. If it shows none as it is written, the prompt stands for them.
    """
    prompt = words_of(_prompt(task, doc))
    joined = f" {' '.join(prompt)} "

    def shown(texts: Iterator[str]) -> list[list[str]]:
        return [words for words in map(words_of, texts) if len(words) >= RUN and f" {' '.join(words)} " in joined]

    fields = shown(value for value in doc.values() if isinstance(value, str))
    if sum(map(len, fields)) < _TELLING:
        fields = shown(_texts_in(doc))
    return {run for words in fields or [prompt] for run in runs_in(words)}


def _prompt(task: Any, doc: Mapping[str, Any]) -> str:
    """Returns an item's prompt without shots. If it has none, the item is all in a choice, or in the right answer."""
    text = task.doc_to_text(doc)
    if isinstance(text, str) and text.strip():
        return text
    target = task.doc_to_target(doc)
    texts = task.doc_to_choice(doc)[:1] if task.get_config("doc_to_choice") else []
    return " ".join(_texts_in([texts, target]))


def _texts_in(value: Any) -> Iterator[str]:
    """Yields the strings in a value, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _texts_in(part)
