"""Draws synthetic receipts, with four questions about each, and writes a recipe that learns to answer them in JSON.

python recipes/images/make_receipts.py receipts
ftcli train receipts/receipts.yaml
"""

import argparse
import datetime
import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

RECIPE = """\
base_model: HuggingFaceTB/SmolVLM-256M-Instruct
adapter: {type: lora, r: 16}
data:
  train: receipts.jsonl
  eval: 0.2                 # the questions about one receipt are held out together
  images: image
  prompt: "{question}"
  completion: "{answer}"
  shuffle: by_image         # so a step has all four questions about each of its receipts
preprocessing:
  max_image_pixels: 262144  # one tile of 512 x 512
trainer:
  batch_size: 16
  epochs: 3
optimizer:
  learning_rate: 1e-3
"""
OWNERS = ("Harbour", "Maple", "Juniper", "Station", "Corner", "Bridge", "Orchard", "Linden", "Summit", "Willow")
TRADES = ("Grocer", "Market", "Deli", "Bakery", "Stores", "Pantry")
GOODS = ("Milk", "Bread", "Coffee", "Apples", "Butter", "Rice", "Eggs", "Honey", "Soap", "Tea", "Pasta", "Cheese")
DATES = ("%d %b %Y", "%Y-%m-%d", "%b %d, %Y")
QUESTIONS = {
    "Give the shop and the date as JSON.": ("shop", "date"),
    "Give the total and the payment as JSON.": ("total", "payment"),
    "Give the receipt's number as JSON.": ("number",),
    "Give the items as JSON.": ("items",),
}
WIDTH, HEIGHT = 400, 512


def receipt(rng: random.Random) -> dict[str, Any]:
    cents = {name: rng.randrange(80, 1500) for name in rng.sample(GOODS, rng.randint(1, 4))}
    return {
        "shop": f"{rng.choice(OWNERS)} {rng.choice(TRADES)}",
        "date": str(datetime.date(2022, 1, 1) + datetime.timedelta(rng.randrange(1400))),
        "number": str(rng.randrange(10000, 100000)),
        "items": {name: f"{price / 100:.2f}" for name, price in cents.items()},
        "total": f"{sum(cents.values()) / 100:.2f}",
        "payment": rng.choice(("card", "cash", "voucher")),
    }


def drawn(fields: dict[str, Any], rng: random.Random) -> Image.Image:
    """On paper of its own shade, in a size and at a slant of its own."""
    paper = rng.randint(225, 255)
    image = Image.new("L", (WIDTH, HEIGHT), paper)
    pen = ImageDraw.Draw(image)
    size = rng.randint(22, 27)
    font = ImageFont.load_default(size)
    margin = rng.randint(20, 50)
    top = rng.randint(30, 60)
    pen.text((WIDTH / 2, top), fields["shop"], 0, ImageFont.load_default(size + 8), "mm")
    date = datetime.date.fromisoformat(fields["date"]).strftime(rng.choice(DATES))
    lines = [("Date", date), ("Receipt no.", fields["number"]), ("", ""), *fields["items"].items(), ("", "")]
    lines += [("TOTAL", fields["total"]), ("Paid by", fields["payment"].upper())]
    for row, (left, right) in enumerate(lines):
        height = top + 55 + row * (size + 11)
        pen.text((margin, height), left, 0, font, "lm")
        pen.text((WIDTH - margin, height), right, 0, font, "rm")
        if not left:
            pen.line((margin, height, WIDTH - margin, height), 90)
    return image.rotate(rng.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor=paper)


def write_receipts(folder: Path, count: int) -> None:
    rng = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(count):
        fields = receipt(rng)
        drawn(fields, rng).save(folder / (name := f"images/{number:04}.png"))
        for question, keys in QUESTIONS.items():
            rows.append({"image": name, "question": question, "answer": json.dumps({key: fields[key] for key in keys})})
    (folder / "receipts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "receipts.yaml").write_text(RECIPE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--receipts", type=int, default=150)
    asked = parser.parse_args()
    write_receipts(asked.folder, asked.receipts)
