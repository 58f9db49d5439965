"""Streams a large corpus to its end: the wait for step 1, the rate, and the memory at each tenth. Linux only.

Usage: python benchmarks/streaming.py TEXT_FILE FOLDER [GIGABYTES]
"""

import json
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch

from ftcli import Observer
from ftcli.build.data import prepare
from ftcli.data.streaming import StreamedSources, StreamingDataset
from ftcli.engines.ranks import Ranks
from ftcli.recipe.load import load_recipe

SHARDS = 40


def write_corpus(text: str, folder: Path, size: float) -> int:
    """Passages of the text, each after a word that no other row has. Returns the number of rows."""
    draw = random.Random(0)
    rows = 0
    folder.mkdir(parents=True)
    for number in range(SHARDS):
        with (folder / f"{number:03}.jsonl").open("w", encoding="utf-8") as file:
            while file.tell() < size / SHARDS:
                start = draw.randrange(len(text) - 6000)
                word = "".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=9))
                print(json.dumps({"text": f"{word} {text[start : start + draw.randrange(500, 6000)]}"}), file=file)
                rows += 1
    return rows


def gigabytes() -> float:
    """Of this process and its worker, with shared pages counted once."""
    own = psutil.Process()
    return float(sum(one.memory_full_info().pss for one in (own, *own.children())) / 1e9)


def main(text: Path, folder: Path, size: float) -> None:
    rows = write_corpus(text.read_text(encoding="utf-8"), folder / "corpus", size)
    recipe = {"base_model": "HuggingFaceTB/SmolLM2-135M", "adapter": {"r": 16}, "output_dir": str(folder / "run")}
    recipe["data"] = {"train": {"path": "./corpus", "streaming": True}}
    (path := folder / "recipe.yaml").write_text(json.dumps(recipe), encoding="utf-8")

    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "ftcli", "train", path, "trainer={max_steps: 1, batch_size: 1}"], check=True)
    print(f"{time.perf_counter() - started:.0f} s for a whole run of one step", flush=True)

    steps = rows // 1000
    _, data = prepare(load_recipe(path, [f"trainer={{max_steps: {steps}, batch_size: 1000}}"]), Observer())
    assert isinstance(data.train, StreamedSources)
    with ExitStack() as stack:
        stream = StreamingDataset(data.train, 1000, data.order.seed, steps, Ranks(torch.device("cpu")), print, stack)
        stream.load_state_dict(0, {})
        started = time.perf_counter()
        tokens = 0
        peak = 0.0
        for step in range(1, steps + 1):
            tokens += sum(len(example.sequences[0]) for example in stream.examples(step))
            peak = max(peak, gigabytes())
            if 10 * step // steps > 10 * (step - 1) // steps:
                rate = tokens / (time.perf_counter() - started)
                print(f"{step / steps:.0%}: at most {peak:.2f} GB, {rate:,.0f} tokens a second", flush=True)
                peak = 0.0


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).absolute(), 1e9 * float(sys.argv[3] if sys.argv[3:] else 5))
