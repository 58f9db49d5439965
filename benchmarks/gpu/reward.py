"""grpo's reward in every tool. A random model solves no problem, so a real reward would give it no gradient."""

from typing import Any


def even_share(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Returns the share of each sample's token ids that are even."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
