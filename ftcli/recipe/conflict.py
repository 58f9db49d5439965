"""What every check of a recipe beyond its schema reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Conflict:
    """A key that does not go with the rest of the recipe, or with this machine."""

    key: str
    cause: str
    fix: str
    depends_on: tuple[str, ...] = ()  # not reported while one of these keys has a mistake of its own
