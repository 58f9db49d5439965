"""How far back a token's attention reaches, in a layer that does not see the whole prefix."""

from typing import Any, NamedTuple


class Window(NamedTuple):
    """The last `size` tokens; or, where it is chunked, the tokens of the same block of that size."""

    size: int
    is_chunked: bool = False

    def start(self, positions: Any) -> Any:
        """Returns the first position that a token at each of these positions sees. It takes an array or a tensor."""
        return positions - positions % self.size if self.is_chunked else positions - self.size + 1
