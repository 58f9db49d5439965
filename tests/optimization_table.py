"""Prints docs/reference/optimizations.md. `make generated` runs it."""

from ftcli.build.forward import optimization_table
from ftcli.extensions.hybrid import Hybrid

HEAD = """# Optimizations

Before step 1, the [self-check](training.md#the-fast-path) tries these in order, each on top of those that have passed.
An optimization stays on only if the model then matches the stock model. `make generated` writes this page.

| Name | What it does | Needs | If it differs |
|---|---|---|---|
"""
OUTCOMES = {
    "skip": "It is left off",
    "warn": "It is left off, with a warning",
    "warn if sampling": "It is left off, with a warning if the trainer samples",
    "error": "The run is refused",
}


def page():
    rows = []
    for entry in optimization_table([Hybrid()]):
        needs = [f"`{name}`" for name in entry.requires] + [f"`{entry.fallback_for}` to be off"] * bool(
            entry.fallback_for
        )
        rows.append(f"| `{entry.name}` | {entry.summary} | {', '.join(needs)} | {OUTCOMES[entry.on_fault]} |\n")
    return HEAD + "".join(rows)


if __name__ == "__main__":
    print(page(), end="")
