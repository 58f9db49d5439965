"""Which elements of a tensor a rank holds. A span is a slice of the flattened tensor, and may be empty."""

import math
from collections.abc import Sequence


def span_of_rows(shape: Sequence[int], rank: int, size: int) -> slice:
    """Whole rows, as FSDP cuts a tensor."""
    rows = span_of_elements(shape[:1], rank, size)
    width = math.prod(shape[1:])
    return slice(rows.start * width, rows.stop * width)


def span_of_elements(shape: Sequence[int], rank: int, size: int) -> slice:
    """An equal number for each rank but the last ones, as ZeRO-3 cuts a tensor."""
    total = math.prod(shape)
    each = -(-total // size)
    return slice(min(rank * each, total), min((rank + 1) * each, total))
