"""Takes a prefix that micro-batches share, such as a long system prompt, out of them, to be computed once.

Only tokens that predict no target are taken, so the micro-batches need nothing of them but their keys and values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcli.data.example import Example
from ftcli.data.images.ids import whole_images
from ftcli.data.packing import Batch, Packer, SharedPrefix, shared_prefix

MicroBatch = list[Example]
SHORTEST = 64  # tokens
_SHARE_OF_BUDGET = 8  # a prefix under an eighth of a micro-batch saves less than its own pass costs


class Pass(NamedTuple):
    """One forward pass of a step."""

    batch: Batch  # without any prefix that is carried
    computed_tokens: int  # a carried prefix counts in the first pass that continues from it


def passes_of(packer: Packer, micros: Sequence[MicroBatch]) -> Iterator[Pass]:
    """Yields the passes that compute a rank's micro-batches."""
    groups = by_shared_prefix(micros, packer.budget) if packer.carries_prefixes else [(None, list(micros))]
    for prefix, group in groups:
        for index, batch in enumerate(map(packer.batch, group)):
            if prefix is None:
                yield Pass(batch, batch.input_ids.size)
                continue
            rest = replace(without_prefix(batch, prefix), ends_prefix=index == len(group) - 1)
            yield Pass(rest, (rest if index else batch).input_ids.size)


def by_shared_prefix(
    micros: Sequence[MicroBatch], budget: int
) -> Iterator[tuple[SharedPrefix | None, list[MicroBatch]]]:
    """Yields groups of consecutive micro-batches, each with any prefix. A group grows while its savings do."""
    shortest = max(SHORTEST, budget // _SHARE_OF_BUDGET)
    group: list[MicroBatch] = []
    ids = np.zeros(0, np.int32)
    for micro in micros:
        start = _unscored_start(micro)
        common = shared_prefix(ids, start)
        if common >= shortest and common * len(group) >= len(ids) * (len(group) - 1):
            group.append(micro)
            ids = ids[:common]
            continue
        if group:
            yield SharedPrefix(ids) if len(group) > 1 else None, group
        group = [micro]
        ids = start
    if group:
        yield SharedPrefix(ids) if len(group) > 1 else None, group


def _unscored_start(micro: MicroBatch) -> NDArray[np.int32]:
    """Returns the tokens that all its sequences begin with, up to the first token that predicts a target."""
    sequences = [sequence for example in micro for sequence in example.sequences]
    first = sequences[0].ids
    if any(other.weights[0] for other in sequences):  # a pooling reads it
        return first[:0]
    before_targets = (int(np.argmax(np.append(other.weights[1:-1] != 0, True))) for other in sequences)
    length = min(*before_targets, *(shared_prefix(first, other.ids) for other in sequences))
    return first[: whole_images(first, length)]


def without_prefix(batch: Batch, prefix: SharedPrefix) -> Batch:
    """Returns the rest of a tree that begins with the prefix. Its tokens keep their positions."""
    assert batch.positions is not None and batch.ends is not None and batch.lasts is not None
    length = len(prefix.ids)
    return replace(
        batch,
        input_ids=batch.input_ids[:, length:],
        mask=batch.mask[:, length:],
        targets=replace(batch.targets, source=batch.targets.source - length),
        positions=batch.positions[length:],
        ends=batch.ends[length:] - length,
        lasts=batch.lasts - length,
        prefix=prefix,
    )
