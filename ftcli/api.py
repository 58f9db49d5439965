"""The commands as functions. Each imports what it needs when it is called, so that `import ftcli` is quick.

Bad input raises InputError, and a failure RunError. An Observer gets the notes, warnings and progress; without one,
warnings are logged.
"""

import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

from ftcli.errors import InputError, RunError
from ftcli.observer import Observer
from ftcli.results import Answer, CheckResult, Diagnosis, Evaluation, Exported, Trained

if TYPE_CHECKING:
    from ftcli.commands.generate.answering import Answerer
    from ftcli.recipe.schema import Recipe

StrPath: TypeAlias = str | os.PathLike[str]
Overrides: TypeAlias = Mapping[str, Any] | Sequence[str]  # by dotted key, or as on the command line


class _Logged(Observer):
    def warn(self, text: str) -> None:
        logging.getLogger("ftcli").warning(text)


_LOGGED = _Logged()


def init(
    data: StrPath | None = None,
    *,
    example: str | None = None,
    output: StrPath | None = None,
    trainer: str | None = None,
    base_model: StrPath | None = None,
    teacher: StrPath | None = None,
    rewards: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    overwrite: bool = False,
    ask: Callable[[str, dict[str, str]], str] | None = None,
    observer: Observer = _LOGGED,
) -> Path:
    """Writes a recipe for `data`, or copies a shipped one. `columns` has keys of the data section, such as prompt."""
    from ftcli.commands.init.draft import Wishes, draft
    from ftcli.commands.init.writing import copy_example
    from ftcli.recipe.flags import source_of

    models = (os.fspath(name) if name else None for name in (base_model, teacher))
    wishes = Wishes(trainer, next(models), next(models), list(rewards), dict(columns or {}))
    if example and not data and wishes == Wishes():
        return copy_example(example, _path(output), overwrite)
    if data and not example:
        return draft(source_of(data, "DATA"), wishes, _path(output), overwrite, ask, observer)
    raise InputError(
        "init takes either data or an example.\n  Give a data file with its flags, or --example NAME alone."
    )


def validate(recipe: StrPath, overrides: Overrides = ()) -> "Recipe":
    """The recipe, or an InputError whose `problems` are every mistake in it."""
    from ftcli.data.checks import checked_recipe

    return checked_recipe(Path(recipe), _words(overrides), machine=True, every_row=True)


def preprocess(
    recipe: StrPath,
    overrides: Overrides = (),
    *,
    show: int | str = 3,
    dump: StrPath | None = None,
    observer: Observer = _LOGGED,
) -> dict[str, Any]:
    """The dry run's facts."""
    from ftcli.data.checks import checked_recipe

    checked = checked_recipe(Path(recipe), _words(overrides), machine=False)

    from ftcli.build.data import prepare
    from ftcli.commands import preprocess as dry_run

    dry_run.check_show(str(show))
    prepared = prepare(checked, observer)
    found = dry_run.report(prepared, str(show))
    if dump:
        dry_run.write_dump(prepared.train, checked.trainer.task, Path(dump))
    return found


def train(
    recipe: StrPath, overrides: Overrides = (), *, overwrite: bool = False, resume_from: StrPath | None = None
) -> Trained:
    """Runs the command in a process of its own, so every GPU is used and is free afterwards. Ctrl-C saves first."""
    flags = ["--json", *["--overwrite"] * overwrite, *[f"--resume-from={resume_from}"] * bool(resume_from)]
    command = [sys.executable, "-P", "-m", "ftcli", "train", *flags, "--", os.fspath(recipe), *_words(overrides)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        try:
            said = child.stdout.read()
        except KeyboardInterrupt:
            child.send_signal(signal.SIGINT)  # if the terminal has sent it one too, the two count as one
            child.communicate()
            raise
    result = json.loads(said or "{}")
    if "status" not in result:
        failure = InputError if child.returncode == InputError.status else RunError
        raise failure(result.get("error", f"Training ended with status {child.returncode}."))
    return cast(Trained, result)


class Chat:
    """A model in memory, and the conversation so far."""

    def __init__(self, answerer: "Answerer") -> None:
        self._answerer = answerer
        self.scores = answerer.model.stored.scores  # it is a reward model

    def say(
        self,
        prompt: str | None,
        *,
        columns: Mapping[str, str] | None = None,
        answer: str | None = None,
        stream: Callable[[str], None] | None = None,
    ) -> Answer:
        """`columns` fill the recipe's templates, `answer` is for a reward model, and `stream` gets each new piece."""
        return self._answerer.say(prompt, columns or {}, answer, stream)

    def reset(self) -> None:
        self._answerer.history.clear()


def chat(
    run: StrPath,
    *,
    base: bool = False,
    system: str | None = None,
    sampling: Mapping[str, float | None] | None = None,
    seed: int = 0,
    base_model: StrPath | None = None,
    observer: Observer = _LOGGED,
) -> Chat:
    """`run` may be one of its checkpoints. `sampling` has the keys of trainer.sampling, and is greedy by default."""
    from ftcli.commands.generate.answering import open_answerer

    answerer = open_answerer(Path(run), _path(base_model), base, system, sampling or {}, seed, observer)
    answerer.load()
    return Chat(answerer)


def generate(
    run: StrPath,
    prompt: str | Sequence[str] | None = None,
    *,
    data: StrPath | None = None,
    output: StrPath | None = None,
    overwrite: bool = False,
    columns: Mapping[str, str] | None = None,
    answer: str | None = None,
    base: bool = False,
    system: str | None = None,
    sampling: Mapping[str, float | None] | None = None,
    seed: int = 0,
    base_model: StrPath | None = None,
    each: Callable[[Answer], None] = lambda answer: None,
    observer: Observer = _LOGGED,
) -> list[Answer]:
    """The answer to a prompt, to each of a list, or to every row of `data`; `each` gets the rows' as they come."""
    if (data is None) == (prompt is None and not columns) or (data and answer) or (output and not data):
        raise InputError("generate takes either one prompt or a file.\n  Give a prompt, or --data with any --output.")

    from ftcli.commands.generate.answering import open_answerer
    from ftcli.commands.generate.tables import check_output, flat, flat_names, write_rows
    from ftcli.recipe.flags import source_of

    source = source_of(data, "--data") if data else None
    answers = list[Answer]()
    answerer = open_answerer(Path(run), _path(base_model), base, system, sampling or {}, seed, observer)
    if output:
        check_output(Path(output), overwrite, answerer.model.stored.recipe, source)
    if source is None:
        prompts = [prompt] if prompt is None or isinstance(prompt, str) else list(prompt)
        return [answerer.alone(one, columns or {}, answer) for one in prompts]

    def kept(made: Answer) -> dict[str, Any]:
        answers.append(made)
        each(made)
        return flat(made)

    asked = answerer.encoder.in_file(source)
    rows = map(kept, answerer.rows(asked))
    if output:
        reasons = bool(answerer.model.merger.renderer.replies.reasoning_closer)
        write_rows(Path(output), rows, flat_names(asked, answerer.model.stored.scores, reasons))
    list(rows)
    return answers


def evaluate(
    run: StrPath,
    *,
    data: StrPath | None = None,
    limit: int | None = None,
    output: StrPath | None = None,
    overwrite: bool = False,
    sampling: Mapping[str, float | None] | None = None,
    base_model: StrPath | None = None,
    observer: Observer = _LOGGED,
) -> Evaluation:
    """The base and the tuned model's metrics, on `data` or the recipe's data.eval."""
    from ftcli.commands.evaluate import evaluation
    from ftcli.commands.evaluate.eval_set import build_eval_set
    from ftcli.commands.generate.tables import check_output
    from ftcli.commands.report.page import renew_page
    from ftcli.commands.trained import open_model, open_stored
    from ftcli.recipe.flags import source_of

    stored = open_stored(Path(run), _path(base_model), observer.warn)
    source = source_of(data, "--data") if data else None
    if output:
        check_output(Path(output), overwrite, stored.recipe, source)
    elif not os.access(stored.folder.path, os.W_OK):
        raise InputError(f"{stored.folder.path} cannot be written.\n  Give a file for the predictions with --output.")
    base = open_model(stored, tuned=False)
    tuned = open_model(stored)
    eval_set = build_eval_set(tuned, source, limit, sampling or {}, observer)
    summary = evaluation.evaluate(base, tuned, eval_set, _path(output), observer)
    renew_page(stored.folder)
    return summary


def export(
    run: StrPath,
    output: StrPath | None = None,
    *,
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    overwrite: bool = False,
    base_model: StrPath | None = None,
    observer: Observer = _LOGGED,
) -> Exported:
    """A plain transformers folder, with any adapter merged in. By default it is RUN/export."""
    from ftcli.commands.export import export_model
    from ftcli.commands.trained import open_stored

    stored = open_stored(Path(run), _path(base_model), observer.warn)
    return export_model(stored, _path(output) or stored.folder.export, dtype, overwrite, observer)


def report(run: StrPath, *others: StrPath, output: StrPath | None = None, overwrite: bool = False) -> Path:
    """Writes one HTML page, and returns where."""
    from ftcli.commands.report.page import write_page

    return write_page([Path(one) for one in (run, *others)], _path(output), overwrite)


def doctor(
    recipe: StrPath | None = None,
    *,
    only: Sequence[str] = (),
    each: Callable[[CheckResult], None] = lambda result: None,
) -> Diagnosis:
    """Runs the checks, or `only` some, in other processes. `each` gets their results as they come."""
    from ftcli.commands.doctor.examination import examine
    from ftcli.recipe.load import load_recipe

    return examine(load_recipe(Path(recipe)) if recipe else None, only, each)


def _path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)


def _words(overrides: Overrides) -> list[str]:
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    return [f"{key}={json.dumps(value, ensure_ascii=False, default=os.fspath)}" for key, value in overrides.items()]
