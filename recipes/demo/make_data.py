"""Writes commands.csv: synthetic smart-home requests, each with the JSON call that carries it out."""

import csv
import json
import random
from itertools import product
from pathlib import Path

ROOMS = ["kitchen", "bedroom", "garage", "hall", "office", "bathroom", "attic", "porch", "nursery", "basement"]
SWITCHED = {
    "on": ["Turn on the {room} {device}", "Switch the {device} on in the {room}", "I need the {room} {device} on"],
    "off": ["Turn off the {room} {device}", "Kill the {device} in the {room}", "Can you shut the {room} {device} off?"],
}
MOVED = {
    "open": ["Open the {room} {device}", "Could you open the {device} in the {room}?"],
    "close": ["Close the {room} {device}", "Please shut the {device} in the {room}"],
}
DEVICES = {"lights": SWITCHED, "fan": SWITCHED, "heater": SWITCHED, "radio": SWITCHED, "blinds": MOVED, "door": MOVED}
HINTS = [
    ("It's too dark in the {room}", "lights", "on"),
    ("The {room} is freezing", "heater", "on"),
    ("It's stuffy in the {room}", "fan", "on"),
    ("The music in the {room} is annoying", "radio", "off"),
]


def rows() -> list[tuple[str, str]]:
    direct = [(text, device, action) for device, ways in DEVICES.items() for action in ways for text in ways[action]]
    found = [
        (text.format(room=room, device=device), json.dumps({"room": room, "device": device, "action": action}))
        for room, (text, device, action) in product(ROOMS, direct + HINTS)
    ]
    random.Random(0).shuffle(found)
    return found


if __name__ == "__main__":
    with Path(__file__).with_name("commands.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("request", "call"), *rows()])
