"""Writes two synthetic files: parcels.jsonl for grpo, and logs.jsonl for CHORD to imitate at first.

The logs are those of a careless assistant. It looks the parcel up in a third of them, and otherwise guesses.
"""

import json
import random
from pathlib import Path
from typing import Any

CITIES = [
    *("Oslo", "Lima", "Cairo", "Perth", "Quito", "Delhi", "Lagos", "Osaka", "Porto", "Turin"),
    *("Dakar", "Hanoi", "Leeds", "Austin", "Geneva", "Bergen", "Munich", "Naples", "Dublin", "Boston"),
    *("Manila", "Vienna", "Warsaw", "Zagreb", "Lyon", "Seoul", "Nairobi", "Toronto", "Denver", "Krakow"),
]
QUESTIONS = ("Where is parcel {}?", "Which city is {} in now?", "I am waiting for {}. Where has it got to?")
rng = random.Random(0)
numbers = iter(rng.sample(range(1000, 10000), 9000))  # no two parcels have the same


def task() -> dict[str, Any]:
    parcels = {f"{rng.choice('BKMRTX')}{next(numbers)}": city for city in rng.sample(CITIES, 3)}
    code = rng.choice(list(parcels))
    return {"prompt": rng.choice(QUESTIONS).format(code), "parcels": parcels, "code": code, "city": parcels[code]}


def log(looks_up: bool) -> dict[str, Any]:
    row = task()
    call = {"function": {"name": "locate", "arguments": {"parcel": row["code"]}}}
    lookup = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": row["city"]}]
    answer = {"role": "assistant", "content": f"It is in {row['city'] if looks_up else rng.choice(CITIES)}."}
    return {"messages": [{"role": "user", "content": row["prompt"]}, *lookup * looks_up, answer]}


if __name__ == "__main__":
    files = {"parcels": [task() for _ in range(400)], "logs": [log(number % 3 == 0) for number in range(240)]}
    for name, rows in files.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
