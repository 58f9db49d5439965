"""Writes sums.csv: synthetic questions of arithmetic, each with a short worked answer."""

import csv
import random
from pathlib import Path

if __name__ == "__main__":
    rows = [(f"What is {a} + {b}?", f"{a} + {b} = {a + b}") for a in range(10, 50) for b in range(2, 22)]
    random.Random(0).shuffle(rows)
    with Path(__file__).with_name("sums.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("question", "answer"), *rows])
