"""An environment with one tool. Each row has a table of its own, so the answer cannot be learnt by heart."""

import re
from typing import Any


class Depot:
    """Knows where some parcels are."""

    def reset(self, parcels: dict[str, str], **row: Any) -> None:
        self.parcels = parcels

    def locate(self, parcel: str) -> str:
        """Gives the city that a parcel is in.

        Args:
            parcel: The parcel's code.
        """
        if parcel not in self.parcels:
            raise ValueError(f"There is no parcel {parcel}.")
        return self.parcels[parcel]


def success(completions: list[list[dict[str, Any]]], city: list[str], **_: Any) -> list[float]:
    """1 if the model's last words name the right city, and no other place or person."""
    last_words = (one[-1]["content"] if one[-1]["role"] == "assistant" else "" for one in completions)
    named = (set(re.findall(r"(?<!^)\b[A-Z][a-z]+", words)) for words in last_words)
    return [float(names == {right}) for names, right in zip(named, city, strict=True)]
