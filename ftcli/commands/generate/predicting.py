"""Runs `ftcli generate` on a classifier, a reranker or an embedding model, which give labels, scores or vectors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftcli.commands.generate.opening import Asking
from ftcli.commands.generate.prompts import TYPED, TYPED_ANSWER, as_lines, first_that_fits, typed_fields
from ftcli.commands.generate.tables import claimed_output, flat, flat_names, write_rows
from ftcli.commands.model_source import ModelSource, open_model
from ftcli.data.encode.head_merging import EmbedMerger, Encoded, TextMerger
from ftcli.data.encode.tokens import UnfitError
from ftcli.data.example import Example
from ftcli.data.formats.columns import only_column
from ftcli.data.formats.conversation import HeadRow, LabelledText, Query
from ftcli.data.formats.detect import TEXT_PAIRS
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.formats.shaping import kept_records
from ftcli.data.records import DataError, Record, loose
from ftcli.data.sources.reading import find
from ftcli.errors import InputError, listing
from ftcli.metrics.assessment import outputs_of
from ftcli.metrics.classes import given_labels, probabilities
from ftcli.model.heads import Classifier, Embedder
from ftcli.observer import Observer
from ftcli.recipe import template
from ftcli.recipe.data import Columns, Source, Task
from ftcli.recipe.trainers import Problem
from ftcli.results import Answer

_TEMPLATES = ("prompt", "second_text", "query", "positive", "negative", "passages")
_OF_PASSAGES = ("positive", "negative", "passages")


def require_nothing_drawn(source: ModelSource, asking: Asking, others: Mapping[str, object]) -> None:
    """Raises if a flag is given that only a model which writes text has a use for. `others` are more, by name."""
    flags = {f"--{name.replace('_', '-')}": value is not None for name, value in asking.sampling.items()}
    given = {"--choices": asking.choices, "--system": asking.system, "--seed": asking.seed, **flags, **others}
    for flag, value in given.items():
        if value:
            raise InputError(f"{flag}: {source.name} is {source.kind}, which writes no text.\n  Leave that out.")


class Predictor:
    """Gives typed texts, or the rows of a file, to a model's head. They go through the run's column templates."""

    def __init__(self, source: ModelSource, tuned: bool, observer: Observer) -> None:
        self.model = open_model(source, tuned)
        if self.model.base.lacks_head and not (tuned and source.checkpoint):
            raise InputError(f"The base model of {source.name} has no trained head.\n  Use the trained run.")
        assert isinstance(self.model.merger, TextMerger)
        self.merger = self.model.merger
        self.source = source
        self.task = source.recipe.trainer.task
        self.trained_on = source.chat_sources[0]
        self.observer = observer

    def typed(self, prompts: Sequence[str | None], values: Mapping[str, str], answer: str | None) -> list[Answer]:
        """Returns the outputs for each typed text or query. `answer` is a second text, or a passage."""
        rows = [self._typed_row(prompt, values, answer) for prompt in prompts]
        for lack in filter(None, map(self._lack, rows)):
            fix = "Give a text, and with --answer a second text only if the model takes pairs."
            if self.task == Task.RANKED:
                fix = "Give a query, and a passage with --answer."
            raise InputError(f"The prompt cannot be used: {lack}.\n  {fix}")
        return self._answers(rows)

    def for_file(
        self, data: Source, output: Path | None, overwrite: bool, each: Callable[[Answer], None]
    ) -> list[Answer]:
        """Returns the outputs for every row of `data`, and writes any output. `each` gets them one by one."""
        with claimed_output(output, overwrite, [self.source.recipe], data):
            read = list(self._rows(data))
            outputs = self._answers([row for _, row in read])
            answers: list[Answer] = []
            for (record, _), found in zip(read, outputs, strict=True):
                answers.append({"source": record.source, "columns": record.fields, **found})
                each(answers[-1])
            failed = [f"{answer['source']} ({answer['error']})" for answer in answers if "error" in answer]
            if failed:
                self.observer.warn(f"{len(failed):,} of {len(answers):,} rows get no answer: {listing(failed, 3)}")
            if output:
                write_rows(output, map(flat, answers), flat_names(answers, ()))
        return answers

    def _typed_row(self, prompt: str | None, values: Mapping[str, str], answer: str | None) -> HeadRow:
        trained_on = self.trained_on
        if self.task == Task.CLASSES:
            first, second, second_template = "prompt", "second_text", trained_on.second_text
        else:
            first, second, second_template = "query", "positive", trained_on.positive or trained_on.passages
        templates = {}
        fields: dict[str, Any] = {}
        if prompt is not None or values:
            templates[first] = getattr(trained_on, first) or f"{{{first}}}"
            if answer is None and self.task == Task.CLASSES and second_template:  # --set may give its columns
                templates[second] = second_template
            fields = typed_fields(trained_on, templates, prompt, values)
        if answer is not None:
            names = template.columns(second_template)
            templates[second] = f"{{{TYPED_ANSWER}}}"
            if second_template and len(names) == 1:  # the answer takes that column's place among the template's words
                templates[second] = second_template.replace(names[0], TYPED_ANSWER)
            fields[TYPED_ANSWER] = answer
        row = self._parser(templates).parse(Record(TYPED, 1, fields))
        assert isinstance(row, HeadRow)
        return row

    def _parser(self, keys: Mapping[str, Any]) -> RecordParser:
        return RecordParser(Columns.model_validate(keys), self.task, needs_targets=False)

    def _rows(self, data: Source) -> Iterator[tuple[Record, HeadRow]]:
        """Yields each record with its row. A plain line is a text to classify, or a passage to embed."""
        lines = as_lines(data)
        if lines and self.task == Task.RANKED:
            raise InputError("--data: a reranker scores passages.\n  Give rows with a query and its passages.")
        parsers = self._parsers(data)
        wanted = frozenset[str]() if lines else parsers[0].wanted
        for record in kept_records(lines or data, find(lines or data, evaluation=True), wanted):
            if lines:
                text = record.fields["text"].removesuffix("\n")
                row: Any = (
                    self._typed_row(text, {}, None) if self.task == Task.CLASSES else self._typed_row(None, {}, text)
                )
                yield record, row._replace(source=record.source)
            else:
                row = first_that_fits(parsers, record)
                yield record, row

    def _parsers(self, data: Source) -> list[RecordParser]:
        """Returns the parsers to try on a row. It may be like the training rows, or lack the query or some passages."""
        source = self.source.completed(data)
        templates = {key: getattr(source, key) for key in _TEMPLATES if getattr(source, key)}
        used = {loose(name) for text in templates.values() for name in template.columns(text)}
        mappings = {name: mapping for name, mapping in (source.map or {}).items() if loose(name) in used}
        left_out: list[tuple[str, ...]] = [()]
        if self.task != Task.CLASSES:
            left_out.append(("negative",))
        if self.task == Task.EMBEDDED:
            left_out += [("query", "negative"), _OF_PASSAGES]
        # A column may have a usual name in place of the run's, but a template's words may not be lost.
        has_words = not all(map(only_column, templates.values()))
        if templates and not has_words and not any(getattr(data, key) for key in _TEMPLATES):
            left_out.append(_TEMPLATES)
        kept = ({key: text for key, text in templates.items() if key not in keys} for keys in left_out)
        return [self._parser(keys | {"map": mappings or None}) for keys in kept]

    def _lack(self, row: HeadRow) -> str:
        """Returns why a row cannot be given to the model, or nothing if it can."""
        is_blank = any(message.blank for message in row.prompt.messages)
        if isinstance(row, LabelledText):
            formats = self.source.trained_formats
            if formats == {TEXT_PAIRS} and len(row.texts) == 1:
                return "the run classifies pairs, and there is no second text"
            if formats and TEXT_PAIRS not in formats and len(row.texts) == 2:
                return "the run classifies single texts, and there is a second text"
            return "it is blank" if is_blank else ""
        if self.task == Task.RANKED and (is_blank or not row.passages):
            return "it lacks a query or a passage"
        return "it is blank" if is_blank and not row.passages else ""

    def _encoded(self, row: HeadRow) -> list[Encoded]:
        merger = self.merger
        try:
            if isinstance(row, LabelledText):
                return [merger.encode(*row.texts)]
            if not isinstance(merger, EmbedMerger):
                return [merger.encode(row.text, passage) for passage in row.passages]
            query = [] if row.prompt.messages[0].blank else [merger.query(row.text)]
            return [*query, *map(merger.passage, row.passages)]
        except UnfitError as error:
            raise DataError(row.source, *error.args) from error

    def _answers(self, rows: Sequence[HeadRow]) -> list[Answer]:
        lacks = list(map(self._lack, rows))
        encoded = [[] if lack else self._encoded(row) for row, lack in zip(rows, lacks, strict=True)]
        texts = [(row.source, text) for row, of_row in zip(rows, encoded, strict=True) for text in of_row]
        cut = sum(text.length > len(text.sequence) for _, text in texts)
        if cut:
            self.observer.warn(f"Texts that are over the limit of {self.merger.cap:,} tokens are cut to it ({cut:,})")
        outputs = np.empty(0, np.float32)
        if texts:
            compute = outputs_of(self.model.load(self.observer), "Answering", self.observer)
            outputs = compute([Example(source, (text.sequence,)) for source, text in texts])
        by_row = np.split(outputs, np.cumsum(list(map(len, encoded)))[:-1]) if rows else []
        return [
            {"error": lack} if lack else self._answer(row, of_row)
            for row, lack, of_row in zip(rows, lacks, by_row, strict=True)
        ]

    def _answer(self, row: HeadRow, outputs: NDArray[np.float32]) -> Answer:
        head = self.model.base.head
        if isinstance(head, Embedder):
            assert isinstance(row, Query)
            return _vectors(outputs, head, has_query=len(outputs) > len(row.passages))
        assert isinstance(head, Classifier)
        if head.labels and head.problem:
            return _labels(outputs, head.problem, head.labels)
        answer: Answer = {"score": float(outputs[0])} if len(outputs) == 1 else {}
        if isinstance(row, Query):
            answer["generated_scores"] = outputs.tolist()
        return answer


def _labels(logits: NDArray[np.float32], problem: Problem, labels: Sequence[str]) -> Answer:
    (chances,) = probabilities(problem, logits)
    given = given_labels(problem, labels, chances)
    answer: Answer = {"generated": ", ".join(given)}
    if problem == Problem.SINGLE_LABEL:
        answer["generated_probability"] = float(chances.max())
    else:
        answer["generated_labels"] = given
    answer["generated_probabilities"] = dict(zip(labels, chances.tolist(), strict=True))
    return answer


def _vectors(outputs: NDArray[np.float32], head: Embedder, has_query: bool) -> Answer:
    """Returns the vector of a row's query or only passage; or of the query and its passages, with their cosines."""
    units = outputs / np.linalg.norm(outputs, axis=1, keepdims=True).clip(min=1e-12)
    vectors = (units if head.normalises else outputs).tolist()
    if len(vectors) == 1:
        return {"generated_vector": vectors[0]}
    if not has_query:
        return {"generated_passage_vectors": vectors}
    cosines = (units[1:] @ units[0]).tolist()
    answer: Answer = {"generated_scores": cosines, "generated_vector": vectors[0]}
    answer["generated_passage_vectors"] = vectors[1:]
    if len(cosines) == 1:
        answer["score"] = cosines[0]
    return answer
