"""Samples the run's rows for an importance matrix, which guides the GGUF types that search for their scales."""

from itertools import cycle

from ftcli.build.data import prepare
from ftcli.commands.model_source import Model
from ftcli.errors import FtcliError, InputError, first_line
from ftcli.observer import Observer
from ftcli.serving.llama_cpp import IMPORTANCE, LlamaCpp, needs_importance, searches

_TOKENS = 1 << 14
CHUNK = 512  # tokens that the model reads at a time


def calibration_text(model: Model, kind: str, tools: LlamaCpp, observer: Observer) -> str | None:
    """Returns a sample of the training rows as the model saw them, or None if this type is made without any.

    Where the rows or llama-imatrix are missing, a type that can do without them gets a warning.
    """
    if not searches(kind):
        return None
    try:
        tools.require(IMPORTANCE)
        if model.stored.has_head:
            raise InputError(f"{IMPORTANCE} takes only models that write text.")
        return _sample(model, observer)
    except FtcliError as error:
        if needs_importance(kind):
            cause = f"--quantize: {kind} needs an importance matrix. {first_line(error)}"
            raise InputError(f"{cause}\n  Mend that, or write q4_k_m.") from error
        observer.warn(f"The file is quantised without an importance matrix. {first_line(error)}")
        return None


def _sample(model: Model, observer: Observer) -> str:
    """Returns training rows in the order of the first epoch, which is random. A few rows are repeated."""
    _, data = prepare(model.recipe, observer)
    texts = []
    tokens = 0
    for count, row in enumerate(cycle(data.order.rows_in(0).tolist())):
        has_enough = tokens >= _TOKENS or (count >= len(data.preview) and tokens >= 4 * CHUNK)
        if has_enough:
            break
        ids = data.preview[row].sequences[0].ids[:_TOKENS].tolist()
        texts.append(model.merger.tokens.decode(ids))
        tokens += len(ids)
    return "".join(texts)
