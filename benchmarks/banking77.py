"""Trains a LoRA adapter on Banking77, then scores it by exact match with stock transformers and peft.

Usage: python benchmarks/banking77.py DATA_FOLDER OUTPUT_DIR
DATA_FOLDER holds train.csv and test.csv from PolyAI's Banking77 (Casanueva et al. 2020, CC BY 4.0).
"""

import csv
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer


def exact_match(model: Any, tokenizer: Any, rows: list[dict[str, str]]) -> int:
    right = 0
    for start in range(0, len(rows), 16):
        batch = rows[start : start + 16]
        chats = [[{"role": "user", "content": row["text"]}] for row in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        outputs = model.generate(**inputs, max_new_tokens=24, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        answers = tokenizer.batch_decode(outputs, skip_special_tokens=True)
        right += sum(answer == row["category"] for answer, row in zip(answers, batch, strict=True))
    return right


def main(data: Path, output: Path) -> None:
    if not (output / "model").exists():
        overrides = [f"data.train={data / 'train.csv'}", f"output_dir={output}"]
        recipe = Path(__file__).with_suffix(".yaml")
        subprocess.run([sys.executable, "-m", "ftcli", "train", str(recipe), *overrides], check=True)
    with (data / "test.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[::10]
    model = AutoPeftModelForCausalLM.from_pretrained(output / "model", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(output / "model", padding_side="left")
    after = exact_match(model, tokenizer, rows)
    with model.disable_adapter():
        before = exact_match(model, tokenizer, rows)
    print(f"Exact match on {len(rows)} rows: {before / len(rows):.1%} before, {after / len(rows):.1%} after")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
