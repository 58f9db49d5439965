"""Fine-tune language models from one YAML recipe. The names here are the public API."""

from ftcli.api import (
    Chat,
    benchmark,
    chat,
    doctor,
    evaluate,
    export,
    generate,
    init,
    plan,
    preprocess,
    push,
    report,
    serve,
    sweep,
    train,
    validate,
)
from ftcli.commands.benchmarks.types import Benchmarked
from ftcli.errors import FtcliError, InputError, RunError
from ftcli.observer import Observer
from ftcli.results import Answer, Diagnosis, Evaluation, Exported, Pushed, Sweep, Trained
from ftcli.version import __version__

__all__ = [
    "Answer",
    "Benchmarked",
    "Chat",
    "Diagnosis",
    "Evaluation",
    "Exported",
    "FtcliError",
    "InputError",
    "Observer",
    "Pushed",
    "RunError",
    "Sweep",
    "Trained",
    "__version__",
    "benchmark",
    "chat",
    "doctor",
    "evaluate",
    "export",
    "generate",
    "init",
    "plan",
    "preprocess",
    "push",
    "report",
    "serve",
    "sweep",
    "train",
    "validate",
]
