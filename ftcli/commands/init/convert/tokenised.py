"""Converts the keys whose meaning depends on the model's tokenizer: packing, and the special tokens."""

import bisect
from collections.abc import Sequence
from typing import Any

from ftcli.commands.init.convert.ledger import Conversion, Packing
from ftcli.errors import FtcliError, first_line
from ftcli.observer import Observer
from ftcli.recipe.schema import Recipe

_ROWS_PACKED = 20_000  # to measure how full the sequences get


def convert_packing(c: Conversion, recipe: Recipe | None, observer: Observer) -> None:
    """Turns the batch size from packed sequences into the rows that they hold. `recipe` is None if it is not valid."""
    if c.packing is None:
        return
    if recipe is None:
        obstacle = "the recipe is not valid yet"
    elif c.streams and not recipe.data.streams and not all(source.is_local for _, source in recipe.data.sources()):
        obstacle = "that would download all of a stream"
    else:
        try:
            _measure(c, c.packing, recipe, observer)
            return
        except FtcliError as error:
            obstacle = first_line(error).rstrip(".")
    sequences = c.recipe["trainer.batch_size"]
    cause = f"trainer.batch_size is {sequences} rows, and should be the rows that fill {sequences} packed sequences"
    c.warn(
        c.packing.key,
        f"{cause}. They cannot be counted: {obstacle}. Correct that and convert again, or raise trainer.batch_size",
    )


def _measure(c: Conversion, packing: Packing, recipe: Recipe, observer: Observer) -> None:
    """Tokenises the data, and sets the batch size to the rows that the tool's packed sequences would hold."""
    from ftcli.build.data import prepare

    _, data = prepare(recipe, observer)
    lengths = data.preview.used_column("longest")[data.order.rows_in(0)]
    length = c.recipe.get("preprocessing.global_max_sequence_length")
    if length is None:
        c.refuse(packing.key, "packing without a length", "Give the config a length limit.")
    if packing.splits_rows:
        rows = length / lengths.mean()
    else:
        rows = rows_per_bin(lengths.tolist(), length * packing.joined, packing.max_rows) / packing.joined
    c.recipe["trainer.batch_size"] = max(1, round(float(rows) * recipe.trainer.batch_size))
    held = f"a sequence of {length:,} tokens holds {rows:,.1f} rows, at {lengths.mean():,.0f} tokens a row"
    c.arithmetic.append(f"With {packing.key}, {held}; trainer.batch_size counts the rows")
    observer.note(
        f"{packing.key}: {recipe.trainer.batch_size} packed sequences are {c.recipe['trainer.batch_size']} rows"
    )


def rows_per_bin(lengths: Sequence[int], capacity: int, max_rows: int | None) -> float:
    """Returns the mean number of whole rows in a bin, when each row goes where it fits best, the longest first."""
    ordered = sorted(lengths, reverse=True)
    open_bins: list[tuple[int, int]] = []  # the free tokens and the rows of each, sorted
    closed = 0
    for step in range(_ROWS_PACKED):
        # Evenly spaced quantiles of the lengths stand in for all the rows.
        length = ordered[(2 * step + 1) * len(ordered) // (2 * _ROWS_PACKED)]
        index = bisect.bisect_left(open_bins, (length, 0))
        free, rows = capacity, 0  # a new bin, unless an open bin has room
        if index < len(open_bins):
            free, rows = open_bins.pop(index)
        if rows + 1 == max_rows:
            closed += 1
        else:
            bisect.insort(open_bins, (free - length, rows + 1))
    return _ROWS_PACKED / (closed + len(open_bins))


def check_special_tokens(c: Conversion, recipe: Recipe | None) -> None:
    """Refuses a special token of the config's that is not the token which ftcli trains in that place."""
    if not c.special_tokens:
        return
    usual = _usual_tokens(recipe) if recipe else None
    for key, token in c.special_tokens.items():
        if usual is None:
            c.warn(
                key,
                f"the tokenizer's token is used, and the tokenizer cannot be opened to check that the token is {token}",
            )
            continue
        known = usual[key.rpartition(".")[2]]
        if token not in known:
            fix = f"Remove that to train with {known[0]}, or save the tokenizer with {token} beside the model."
            c.refuse(key, f"setting that changes the tokenizer's token to {token}", fix)


def _usual_tokens(recipe: Recipe) -> dict[str, list[Any]] | None:
    """Returns the texts that each special token has in training, or None if the tokenizer cannot be opened."""
    from ftcli.build.tokenizer import base_and_merger

    try:
        base, merger = base_and_merger(recipe)
    except FtcliError:
        return None
    tokenizer = base.tokenizer
    stops = [tokenizer.eos_token]
    if not all(recipe.data.completed(source).text for _, source in recipe.data.sources("train")):
        stops = tokenizer.convert_ids_to_tokens(list(merger.renderer.stop_ids))
        if recipe.preprocessing.chat_template != "none":  # the template ends a turn, whatever eos_token is
            stops.append(tokenizer.eos_token)
    return {"eos_token": stops, "bos_token": [tokenizer.bos_token]}
