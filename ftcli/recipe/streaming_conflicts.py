"""Keys that need all of the training rows at once, which a stream never has."""

from collections.abc import Iterator

from ftcli.recipe.conflict import Conflict
from ftcli.recipe.data import HeldOut
from ftcli.recipe.schema import Recipe
from ftcli.recipe.values import epochs_in


def streaming_conflicts(recipe: Recipe) -> Iterator[Conflict]:
    """Every conflict with a source's `streaming`."""
    data = recipe.data
    trainer = recipe.trainer
    trained = dict(data.sources("train"))
    if data.streams and trainer.expert_mixing and not trainer.expert_mixing.expert:
        fix = "Name a source that does not stream in trainer.chord.expert."
        yield Conflict("trainer.chord", "cannot take its expert rows from a stream", fix, ("data.train",))
    elif any(source.streaming for source in recipe.all_sources()[len(trained) :]):
        key = next((f"{key}.streaming" for key, source in data.sources("eval") if source.streaming), "data")
        yield Conflict(key, "streams a source that is not data.train", "Remove streaming there, and set limit.")
    if not data.streams:
        return
    on_streaming = ("data.train",)
    first = next(f"{key}.streaming" for key, source in trained.items() if source.streaming)
    if trainer.type == "kto":
        cause = f"does not work with {trainer.type}, which needs all the rows before step 1"
        yield Conflict(first, cause, "Remove it, and set limit if there are too many.", ("trainer",))
        return
    if not trainer.max_steps:
        yield Conflict(first, "needs trainer.max_steps, since a stream's length is unknown", "Set it.", ("trainer",))
    for key, source in trained.items():
        if not source.streaming:
            yield Conflict(key, "does not stream, and another source does", "Set streaming on all, or on none.")
        if source.limit:
            yield Conflict(f"{key}.limit", "samples from all the rows", "Remove it; trainer.max_steps ends a stream.")
        if source.first:
            yield Conflict(f"{key}.first", "does not work on a stream", "Remove it; trainer.max_steps ends a stream.")
        if source.weight != 1 and len(trained) == 1:
            yield Conflict(f"{key}.weight", "has no effect on the only stream", "Remove it.")
    if isinstance(data.eval, HeldOut):
        yield Conflict("data.eval", "cannot hold rows out of a stream", "Give a file to evaluate on.", on_streaming)
    if data.deduplicate:
        yield Conflict("data.deduplicate", "does not work on a stream", "Remove it.", on_streaming)
    for name in ("eval_every", "save_every"):
        if isinstance(interval := getattr(trainer, name), str) and epochs_in(interval):
            yield Conflict(f"trainer.{name}", "counts epochs, which a stream has not", "Write steps.", on_streaming)
