"""Writes pairs.csv and labelled.csv: synthetic questions, answered briefly (preferred) or with padding."""

import csv
import random
from pathlib import Path

UNITS = [("hours", "days", 24), ("minutes", "hours", 60), ("days", "weeks", 7), ("months", "years", 12)]
QUESTIONS = [
    "How many {small} are in {n} {large}?",
    "Convert {n} {large} to {small}.",
    "{n} {large} is how many {small}?",
]
OPENINGS = ["What a great question! ", "I would be happy to help. ", "Well, let me think. ", "", ""]
CLOSINGS = [" I hope that helps!", " Let me know if you need more.", " Is there anything else?"]


def pairs() -> list[tuple[str, str, str]]:
    draw, rows = random.Random(0), []
    for small, large, factor in UNITS:
        for n in range(2, 42):
            answer = f"{n} {large} is {n * factor} {small}."
            question = draw.choice(QUESTIONS).format(n=n, small=small, large=large)
            rows.append((question, answer, draw.choice(OPENINGS) + answer + draw.choice(CLOSINGS)))
    draw.shuffle(rows)
    return rows


if __name__ == "__main__":
    labelled = [(row[0], row[1 + i % 2], ("good", "bad")[i % 2]) for i, row in enumerate(pairs())]
    tables = {
        "pairs": [("prompt", "chosen", "rejected"), *pairs()],
        "labelled": [("prompt", "completion", "label"), *labelled],
    }
    for name, table in tables.items():
        with Path(__file__).with_name(f"{name}.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(table)
