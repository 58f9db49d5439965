"""Offers the commands as functions. Each imports what it needs when it is called, so that `import ftcli` is quick.

Bad input raises InputError, and a failure RunError. An Observer gets the notes, warnings and progress; without one,
warnings are logged.
"""

import json
import logging
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, cast

from ftcli.commands.benchmarks.types import Benchmarked, BenchmarkRequest
from ftcli.errors import InputError, RunError
from ftcli.masking import masked
from ftcli.observer import Observer
from ftcli.processes import LOOPBACK
from ftcli.results import Answer, CheckResult, Diagnosis, Evaluation, Exported, Pushed, Sweep, Trained

if TYPE_CHECKING:
    from ftcli.commands.generate.answering import Answerer
    from ftcli.recipe.schema import Recipe

StrPath: TypeAlias = str | os.PathLike[str]
Overrides: TypeAlias = Mapping[str, Any] | Sequence[str]  # by dotted key, or as on the command line
RecipeLike: TypeAlias = StrPath | Mapping[str, Any]  # a file, or what it would hold; rows may stand for a source's path
# A run, a checkpoint, a recipe, a model's or an adapter's folder or Hub id, or a server's URL. A mapping is a recipe,
# or a model's name with its options.
ModelLike: TypeAlias = StrPath | Mapping[str, Any]
Send: TypeAlias = Literal["auto", "prompt", "text", "completion"]
Rows: TypeAlias = Any  # a path, a mapping with a path and options, a list of mappings, a DataFrame or a Dataset


class _Logged(Observer):
    """Logs warnings, and ignores the rest."""

    def warn(self, text: str) -> None:
        logging.getLogger("ftcli").warning(masked(text))


_LOGGED = _Logged()


def init(
    data: StrPath | None = None,
    *,
    example: str | None = None,
    config: StrPath | None = None,
    devices: int | None = None,
    from_run: StrPath | None = None,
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
    """Writes a recipe for `data`, converts another tool's `config`, or copies a shipped `example`.

    It returns the recipe's path. `columns` has keys of the data section, such as prompt.
    """
    from ftcli.commands.init.convert.conversion import convert_config
    from ftcli.commands.init.draft import InitFlags, draft
    from ftcli.commands.init.writing import copy_example
    from ftcli.recipe.flags import source_of

    base_name = os.fspath(base_model) if base_model else None
    teacher_name = os.fspath(teacher) if teacher else None
    flags = InitFlags(trainer, base_name, teacher_name, list(rewards), dict(columns or {}), _path(from_run))
    source = source_of(data, "DATA") if data else None
    if config:
        if example or flags != InitFlags(flags.trainer, flags.base_model):
            raise InputError("--from takes only data, --base-model, --trainer and --devices.\n  Leave the rest out.")
        return convert_config(Path(config), source, flags, devices, _path(output), overwrite, observer)
    if devices:
        raise InputError("--devices is for a config's batch size.\n  Leave it out, or give --from.")
    if example and not data and flags == InitFlags():
        return copy_example(example, _path(output), overwrite)
    if source and not example:
        return draft(source, flags, _path(output), overwrite, ask, observer)
    raise InputError(
        "init takes either data or an example.\n  Give a data file with its flags, --from CONFIG, or --example NAME."
    )


def validate(recipe: RecipeLike, overrides: Overrides = ()) -> "Recipe":
    """Checks a recipe and its data files, and returns the recipe.

    If it has mistakes, it raises an InputError whose `problems` are all of them.
    """
    from ftcli.commands.given import recipe_of

    return recipe_of(recipe, overrides, machine=True, every_row=True)


def preprocess(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    show: int | str = 3,
    dump: StrPath | None = None,
    observer: Observer = _LOGGED,
) -> dict[str, Any]:
    """Tokenises a recipe's data without loading weights, and returns the dry run's facts: counts and examples.

    `show` is a number of examples, or one row as FILE:LINE. `dump` gets every training row's tokens as JSON Lines.
    """
    from ftcli.commands.given import recipe_of

    checked = recipe_of(recipe, overrides, machine=False)

    from ftcli.commands.preprocess import dry_run

    return dry_run(checked, str(show), Path(dump) if dump else None, observer)


def plan(
    recipe: ModelLike,
    overrides: Overrides = (),
    *,
    gpu: str | None = None,
    gpus: int = 1,
    gpu_memory: str | None = None,
    teraflops: float | None = None,
    price: float | None = None,
    length: int | None = None,
    host_memory: str | None = None,
    observer: Observer = _LOGGED,
) -> dict[str, Any]:
    """Returns estimates of the memory, time and cost of a recipe, or of LoRA on a model, on `gpus` GPUs.

    The GPU is given by its name, or by its memory and rate. With `length`, it plans for rows that long, and only the
    model's config is read.
    """
    from ftcli.commands.plan import Request, report_on

    request = Request(gpu, gpus, price, length, host_memory, gpu_memory, teraflops)
    return report_on(recipe, overrides, request, observer)


def train(
    recipe: RecipeLike, overrides: Overrides = (), *, overwrite: bool = False, resume_from: StrPath | None = None
) -> Trained:
    """Trains the recipe, or resumes its stopped run, and returns the result.

    It runs the command in a separate process, so every GPU is used and is free afterwards. Ctrl-C saves first.
    """
    from ftcli.engines.launch import train_command

    with _as_arguments(recipe, overrides) as arguments:
        return _run_training(train_command(arguments, overwrite=overwrite, resume_from=resume_from))


@contextmanager
def _as_arguments(recipe: RecipeLike, overrides: Overrides, home: StrPath | None = None) -> Iterator[list[str]]:
    """Yields a recipe's path and its overrides as command-line arguments, writing a temporary recipe if need be.

    Rows that are in memory are kept in inputs/ under the run, or under `home`.
    """
    from ftcli.commands.given import needs_a_file, recipe_of, words_of
    from ftcli.recipe.load import dump_recipe

    if not needs_a_file(recipe, overrides):
        yield [str(recipe), *words_of(overrides)]
        return
    inputs = Path(home or recipe_of(recipe, overrides, machine=True).output_dir or "").absolute() / "inputs"
    with tempfile.TemporaryDirectory(prefix="ftcli-") as folder:
        path = Path(folder, "recipe.yaml")
        checked = recipe_of(recipe, overrides, machine=True, folder=inputs)
        path.write_text(dump_recipe(checked, with_defaults=False), encoding="utf-8")  # a resumed run has its defaults
        yield [str(path)]


def _run_training(command: list[str]) -> Trained:
    """Runs `ftcli train --json`, and returns its result or raises its error."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        try:
            output = child.stdout.read()
        except KeyboardInterrupt:
            child.send_signal(signal.SIGINT)  # if the terminal has sent it one too, the two count as one
            child.communicate()
            raise
    result = json.loads(output or "{}")
    if "status" not in result:
        failure = InputError if child.returncode == InputError.status else RunError
        raise failure(result.get("error", f"Training ended with status {child.returncode}."))
    return cast(Trained, result)


def sweep(
    recipe: RecipeLike,
    varied: Mapping[str, Sequence[Any] | str] | Sequence[str],
    *,
    trials: int | None = None,
    metric: str | None = None,
    output: StrPath | None = None,
    parallel: int | None = None,
    observer: Observer = _LOGGED,
) -> Sweep:
    """Trains with each of several settings, and returns the runs ranked.

    `varied` has a list of values for each key, or a range as text, such as 1e-5..1e-3.
    """
    from ftcli.commands.given import recipe_of, sweep_words
    from ftcli.commands.sweep import sweeping
    from ftcli.training.stopping import StopRequest

    if isinstance(recipe, Mapping):
        output = output or sweeping.default_folder(recipe_of(recipe, (), machine=True))
    request = sweeping.Request(trials, metric, _path(output), parallel)
    with _as_arguments(recipe, (), output) as (path, *_):
        result = sweeping.sweep(Path(path), sweep_words(varied), request, StopRequest(), observer)
    if result["status"] == "stopped":
        raise KeyboardInterrupt
    return result


class Chat:
    """Holds a model in memory, and the conversation so far."""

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
        images: Sequence[StrPath] = (),
    ) -> Answer:
        """Sends the next message, and returns the model's answer, or a reward model's score of `answer`.

        `columns` fill the recipe's templates, and `stream` gets each new piece of text.
        """
        return self._answerer.say(prompt, columns or {}, answer, stream, _listed(images))

    def reset(self) -> None:
        """Forgets the conversation."""
        self._answerer.history.clear()


def chat(
    run: ModelLike,
    *,
    like: ModelLike | None = None,
    base: bool = False,
    system: str | None = None,
    sampling: Mapping[str, float | None] | None = None,
    seed: int = 0,
    base_model: StrPath | None = None,
    model: str | None = None,
    api_key_variable: str | None = None,
    send: Send = "auto",
    observer: Observer = _LOGGED,
) -> Chat:
    """Loads any model, or with `base` a run's model from before training, and returns a Chat with it.

    `sampling` has the keys of trainer.sampling, and is greedy by default. `model` names one of a server's models.
    """
    from ftcli.commands.generate.opening import Asking, open_answerer, open_asked
    from ftcli.disk.journal import Journal
    from ftcli.serving.endpoint import ServerFlags

    server = ServerFlags(model, api_key_variable, send)
    asking = Asking(run, like, base, _path(base_model), system, sampling or {}, seed, server)
    answerer = open_answerer(open_asked(asking, observer), asking, Journal(), observer, runs_program=False)
    if not answerer.server:
        answerer.load()
    return Chat(answerer)


def serve(
    run: ModelLike,
    *,
    host: str = LOOPBACK,
    port: int = 8000,
    api_key_variable: str | None = None,
    bake_prompt: bool = False,
    like: ModelLike | None = None,
    base: bool = False,
    system: str | None = None,
    sampling: Mapping[str, float | None] | None = None,
    base_model: StrPath | None = None,
    on_ready: Callable[[str], None] = lambda url: None,
    observer: Observer = _LOGGED,
) -> NoReturn:
    """Serves any model through OpenAI's chat completions API, until it is interrupted. `on_ready` is given the URL.

    `sampling` has the keys of trainer.sampling, for what a request leaves out.
    """
    from ftcli.commands import serve as command
    from ftcli.commands.generate.opening import Asking
    from ftcli.serving.endpoint import ServerFlags

    asking = Asking(run, like, base, _path(base_model), system, sampling or {}, 0, ServerFlags())
    command.serve(asking, command.Address(host, port, api_key_variable), bake_prompt, observer, on_ready)


def generate(
    run: ModelLike,
    prompt: str | Sequence[str] | None = None,
    *,
    data: Rows = None,
    output: StrPath | None = None,
    overwrite: bool = False,
    columns: Mapping[str, str] | None = None,
    images: Sequence[StrPath] = (),
    answer: str | None = None,
    choices: str | Sequence[str] | None = None,
    like: ModelLike | None = None,
    base: bool = False,
    system: str | None = None,
    sampling: Mapping[str, float | None] | None = None,
    seed: int = 0,
    base_model: StrPath | None = None,
    samples: int = 1,
    rewards: Sequence[str | Mapping[str, Any]] = (),
    keep: Literal["all", "passing", "best", "pairs"] | None = None,
    min_reward: float | None = None,
    exclude: Sequence[ModelLike] = (),
    model: str | None = None,
    api_key_variable: str | None = None,
    send: Send = "auto",
    concurrency: int | None = None,
    requests_per_minute: float | None = None,
    tokens_per_minute: float | None = None,
    each: Callable[[Answer], None] = lambda answer: None,
    observer: Observer = _LOGGED,
) -> list[Answer]:
    """Returns any model's answers to a prompt, to each of a list of prompts, or to every row of `data`.

    With `keep`, `output` gets training rows that are made of the answers. `each` gets a file's answers as they come.
    """
    has_data = data is not None
    is_typed = prompt is not None or bool(columns or images or (answer and not has_data))
    if has_data == is_typed or (has_data and answer) or (output and not has_data):
        raise InputError("generate takes either one prompt or a file.\n  Give a prompt, or --data with any --output.")

    from ftcli.commands.generate.command import Making, generate_for_file
    from ftcli.commands.generate.opening import Asking, open_answerer, open_asked
    from ftcli.commands.generate.predicting import Predictor, require_nothing_drawn
    from ftcli.commands.given import given_source
    from ftcli.disk.journal import Journal
    from ftcli.serving.endpoint import ServerFlags

    server = ServerFlags(model, api_key_variable, send, concurrency, requests_per_minute, tokens_per_minute)
    asking = Asking(run, like, base, _path(base_model), system, sampling or {}, seed, server, choices)
    making = Making(samples, rewards, keep, min_reward, _several(exclude))
    rows = given_source(data, "--data")
    if making.is_asked_for and not rows:
        raise InputError("--samples, --reward and --keep are for a file of prompts.\n  Give it with --data.")
    source = open_asked(asking, observer)
    prompts = [prompt] if prompt is None or isinstance(prompt, str) else list(prompt)
    if source.has_head:
        require_nothing_drawn(source, asking, {"--image": images, "--samples, --reward or --keep": making.is_asked_for})
        predictor = Predictor(source, not base, observer)
        if rows:
            return predictor.for_file(rows, _path(output), overwrite, each)
        return predictor.typed(prompts, columns or {}, answer)
    if rows:
        return generate_for_file(source, asking, making, rows, _path(output), overwrite, each, observer)
    answerer = open_answerer(source, asking, Journal(), observer)
    return answerer.each(prompts, columns or {}, answer, _listed(images))


def evaluate(
    run: ModelLike,
    *,
    against: ModelLike | Sequence[ModelLike] | None = None,
    endpoint: str | None = None,
    model: str | Sequence[str] | None = None,
    api_key_variable: str | None = None,
    send: Send = "auto",
    concurrency: int | None = None,
    requests_per_minute: float | None = None,
    tokens_per_minute: float | None = None,
    data: Rows = None,
    limit: int | None = None,
    metrics: Sequence[str | Mapping[str, Any]] = (),
    choices: str | Sequence[str] | None = None,
    turns: str | None = None,
    general: Rows = None,
    corpus: Rows = None,
    output: StrPath | None = None,
    overwrite: bool = False,
    sampling: Mapping[str, float | None] | None = None,
    base_model: StrPath | None = None,
    observer: Observer = _LOGGED,
) -> Evaluation:
    """Returns any model's metrics beside those of the models `against`; for a run, by default, beside its base's.

    They are measured on `data`, or else on the recipe's data.eval.
    """
    from ftcli.commands.evaluate.command import Compared, Scoring, evaluate_rows
    from ftcli.commands.given import is_url
    from ftcli.serving.endpoint import ServerFlags

    if endpoint and not is_url(endpoint):
        raise InputError("--endpoint: that is not a URL.\n  Write one such as http://localhost:8080/v1.")
    server = ServerFlags(None, api_key_variable, send, concurrency, requests_per_minute, tokens_per_minute)
    compared = Compared([run, *_several(against), *_several(endpoint)], _path(base_model), _several(model), server)
    scoring = Scoring(data, limit, metrics, choices, turns, general, corpus, sampling or {})
    return evaluate_rows(compared, scoring, _path(output), overwrite, observer)


def benchmark(
    run: ModelLike,
    names: str | Sequence[StrPath],
    *,
    against: ModelLike | Sequence[ModelLike] | None = None,
    shots: int | None = None,
    limit: int | None = None,
    chat_template: bool = False,
    output: StrPath | None = None,
    overwrite: bool = False,
    base_model: StrPath | None = None,
    observer: Observer = _LOGGED,
) -> Benchmarked:
    """Returns a model's scores on tasks of lm-evaluation-harness, beside its base's or those of the models `against`.

    It is `ftcli evaluate --benchmark`.
    """
    from ftcli.commands.evaluate.command import Compared, evaluate_benchmarks
    from ftcli.serving.endpoint import ServerFlags

    compared = Compared([run, *_several(against)], _path(base_model), (), ServerFlags())
    request = BenchmarkRequest(list(map(os.fspath, _several(names))), shots, limit, chat_template)
    return evaluate_benchmarks(compared, request, _path(output), overwrite, observer)


def export(
    run: StrPath,
    output: StrPath | None = None,
    *,
    format: Literal["transformers", "gguf", "ollama"] = "transformers",
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    quantize: str | None = None,
    score_rows: int | None = None,
    merge: StrPath | Sequence[StrPath] = (),
    merge_method: Literal["linear", "ties", "dare"] | None = None,
    merge_weights: Sequence[float] | None = None,
    merge_density: float | None = None,
    adapter_only: bool = False,
    bake_prompt: bool = False,
    shard_size: str | None = None,
    llama_cpp: StrPath | None = None,
    download_converter: bool = False,
    confirm: Callable[[str], bool] | None = None,
    check: bool = True,
    overwrite: bool = False,
    base_model: StrPath | None = None,
    observer: Observer = _LOGGED,
) -> Exported:
    """Writes a folder to serve, by default RUN/export, and tries it in the program that will run it.

    If llama.cpp's converter is missing and `download_converter` is false, `confirm` is asked whether to download it.
    `merge` names other runs of the same base, whose adapters are merged with this run's.
    """
    from ftcli.commands.export.exporting import export_model
    from ftcli.commands.export.merging import merge_of
    from ftcli.commands.export.options import Options
    from ftcli.commands.saved_run import open_saved_run

    stored = open_saved_run(Path(run), _path(base_model), observer.warn)
    others = [open_saved_run(Path(other), _path(base_model), observer.warn) for other in _several(merge)]
    if others and not output:
        raise InputError("--merge: a merge of several runs has no default folder.\n  Name a folder with --output.")
    options = Options(
        score_rows=score_rows,
        merge=merge_of([stored, *others], merge_method, merge_weights, merge_density),
        format=format,
        dtype=dtype,
        quantize=quantize,
        adapter_only=adapter_only,
        bake_prompt=bake_prompt,
        shard_size=shard_size,
        llama_cpp=_path(llama_cpp),
        check=check,
        download_converter=download_converter,
        confirm=confirm,
    )
    return export_model(stored, _path(output) or stored.folder.export, options, overwrite, observer)


def push(
    run: StrPath,
    repo: str,
    *,
    export: StrPath | None = None,
    public: bool = False,
    overwrite: bool = False,
    base_model: StrPath | None = None,
    observer: Observer = _LOGGED,
) -> Pushed:
    """Uploads an export to the Hugging Face Hub, privately unless told otherwise. By default it is RUN/export."""
    from ftcli.commands import push as pushing
    from ftcli.commands.saved_run import open_saved_run

    stored = open_saved_run(Path(run), _path(base_model), observer.warn)
    return pushing.push(stored, repo, _path(export), public, overwrite, observer)


def report(run: StrPath, *others: StrPath, output: StrPath | None = None, overwrite: bool = False) -> Path:
    """Writes one HTML page about the runs, and returns its path."""
    from ftcli.commands.report.page import write_page

    return write_page([Path(folder) for folder in (run, *others)], _path(output), overwrite)


def doctor(
    recipe: StrPath | None = None,
    *,
    only: Sequence[str] = (),
    each: Callable[[CheckResult], None] = lambda result: None,
) -> Diagnosis:
    """Checks that training works on this machine, and returns the results.

    The checks, or `only` some of them, run in other processes. `each` gets their results as they come.
    """
    from ftcli.commands.doctor.examination import examine
    from ftcli.recipe.load import load_recipe

    return examine(load_recipe(Path(recipe)) if recipe else None, only, each)


def _listed(images: Sequence[StrPath]) -> list[str]:
    """Returns the images' paths as strings. A single image may be given without a list."""
    if isinstance(images, str | os.PathLike):
        return [os.fspath(images)]
    return [os.fspath(image) for image in images]


def _several(given: Any) -> list[Any]:
    """Returns the values of an argument that may be None, a single value or a list of values."""
    if isinstance(given, str | os.PathLike | Mapping):
        return [given]
    return list(given or ())


def _path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)
