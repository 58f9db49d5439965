"""Prints docs/reference/compatibility.md. `make generated` runs it."""

from collections import Counter

from ftcli.recipe.compatibility import INCOMPATIBLE

HEAD = """# Features that do not go together

Generated from `ftcli/recipe/compatibility.py` by `make generated`. `ftcli validate` refuses a pair if the recipe, or
the config of a local model or adapter, shows both features. A feature that shows only in the rows, the weights or the
machine is refused when it is found. What a single model cannot do is found by trying it; see
[Model families](families.md).

The last column says whose limit it is. No implementation could lift a limit of the method.
There are {total} pairs: {counts}.

| Feature | With | Reason | Fix | Limit of |
|---|---|---|---|---|
"""


def page():
    counts = Counter(row.limit for row in INCOMPATIBLE).most_common()
    head = HEAD.format(total=len(INCOMPATIBLE), counts=", ".join(f"{count} of {limit}" for limit, count in counts))
    rows = [(row.first.name, row.second.name, row.reason, row.fix, row.limit) for row in INCOMPATIBLE]
    return head + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    print(page(), end="")
