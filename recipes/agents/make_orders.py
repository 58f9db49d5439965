"""Writes synthetic files for helpdesk.py: orders.jsonl for grpo, and helpdesk-logs.jsonl for CHORD to imitate first.

The logs are those of a careless assistant, and teach only the form of each step. It takes each of its three decisions
rightly in two cases of five: to look the order up, to put the parcel in its summary, and to look that parcel up.
"""

import json
import os
import random
from pathlib import Path
from typing import Any

from make_parcels import CITIES

os.environ.setdefault("OPENAI_API_KEY", "unused")  # the agent makes its client when it is imported
from helpdesk import SUMMARISE, TOOLS

CARE = 0.4
QUESTIONS = ("Where is order {}?", "Which city is order {} in?", "Has order {} got far?")
rng = random.Random(0)
numbers = iter(rng.sample(range(100, 1000), 900))  # no two orders have the same


def task() -> dict[str, str]:
    """Returns a row. Its parcel and its city follow from nothing, so only the tools can give them."""
    order = str(next(numbers))
    parcel = f"{rng.choice('BKMRTX')}{rng.randrange(10, 100)}"
    return {
        "question": rng.choice(QUESTIONS).format(order),
        "order": order,
        "parcel": parcel,
        "city": rng.choice(CITIES),
    }


def said(role: str, text: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": text, **more}


def lookup(tool: str, result: str, **arguments: str) -> list[dict[str, Any]]:
    return [
        said("assistant", "", tool_calls=[{"function": {"name": tool, "arguments": arguments}}]),
        said("tool", result),
    ]


def logs(row: dict[str, str]) -> list[list[dict[str, Any]]]:
    """Returns the conversations of one rollout: that before the summary, and any after it."""
    question = said("user", row["question"])
    guess = said("assistant", f"It is in {rng.choice(CITIES)}.")
    if rng.random() > CARE:
        return [[question, guess]]
    has_parcel = rng.random() < CARE
    summary = f"The parcel is {row['parcel']}." if has_parcel else "I looked the order up."
    before = [question, *lookup("parcel_of", row["parcel"], order=row["order"]), said("user", SUMMARISE)]
    after = [said("user", f"{row['question']}\nNotes: {summary}"), guess]
    if has_parcel and rng.random() < CARE:
        after[1:] = [
            *lookup("city_of", row["city"], parcel=row["parcel"]),
            said("assistant", f"It is in {row['city']}."),
        ]
    return [[*before, said("assistant", summary)], after]


if __name__ == "__main__":
    rows = [task() for _ in range(300)]
    chats = [{"messages": messages} for _ in range(500) for messages in logs(task())]
    files: dict[str, list[Any]] = {"orders": rows, "helpdesk-logs": chats}
    for name, lines in files.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    Path(__file__).with_name("helpdesk-tools.json").write_text(json.dumps(TOOLS))
