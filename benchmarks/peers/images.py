"""An epoch of sft on drawn receipts, with four questions about each, with ftcli and with TRL.

    python -m benchmarks.peers.images

Both tools get the same rows in the same order, one tile for each image, a frozen tower, and LoRA of one rank.
"""

import argparse
import json
import os
import random
import runpy
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.peers.__main__ import show
from benchmarks.peers.job import LEARNING_RATE, RANK, RECORDS, Job, Result
from benchmarks.peers.tools import NO_TELEMETRY, run

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EDGE = 512  # pixels
QUESTIONS = 4


def write_task(job: Job, shuffled: bool, micro_batch_tokens: int | None) -> None:
    """Unless they are shuffled, a step has all the questions about its receipts."""
    folder = Path(job.folder)
    script = runpy.run_path(str(Path(__file__).parents[2] / "recipes/images/make_receipts.py"))
    script["write_receipts"](folder, job.steps * RECORDS // QUESTIONS)
    lines = (folder / "receipts.jsonl").read_text().splitlines(keepends=True)
    (folder / "rows.jsonl").write_text("".join(random.Random(0).sample(lines, len(lines)) if shuffled else lines))
    recipe = {
        "base_model": job.model,
        "adapter": {"r": RANK, "alpha": 2 * RANK},
        "data": {"train": "rows.jsonl", "images": "image", "shuffle": False},
        "preprocessing": {"max_image_pixels": EDGE**2},
        "trainer": {
            "batch_size": RECORDS,
            "precision": job.precision,
            "micro_batch_tokens": micro_batch_tokens or "auto",
        },
        "optimizer": {"learning_rate": LEARNING_RATE, "schedule": "constant", "warmup": 0},
        "engine": {"processes": 1},
        "output_dir": "run",
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))


def compared(pairs: list[tuple[Result, Result]]) -> list[str]:
    """A row of the table."""

    def both(values: list[list[float]], digits: int) -> str:
        return " / ".join(f"{median(side):,.{digits}f}" for side in zip(*values, strict=True))

    ratios = sorted(theirs.seconds / ours.seconds for ours, theirs in pairs)
    return [
        both([[one.seconds for one in pair] for pair in pairs], 1),
        f"{median(ratios):.2f}x",
        f"{ratios[0]:.2f}-{ratios[-1]:.2f}",
        both([[one.memory / 1e9 for one in pair] for pair in pairs], 2),
        both([[one.checks[0] for one in pair] for pair in pairs], 3),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16")
    parser.add_argument("--trl-micro-batch", type=int, default=4)
    parser.add_argument("--micro-batch-tokens", type=int, help="ftcli's; auto by default")
    parser.add_argument("--shuffled", action="store_true", help="part the questions about a receipt")
    asked = parser.parse_args()
    os.environ.update(NO_TELEMETRY)
    with tempfile.TemporaryDirectory() as folder:
        ours = Job(
            "sft", folder, MODEL, "", "", asked.steps, asked.precision, True, asked.trl_micro_batch, tool="ftcli"
        )
        write_task(ours, asked.shuffled, asked.micro_batch_tokens)
        pairs = [(run(ours, None), run(replace(ours, tool="trl-images"), None)) for _ in range(asked.pairs)]
    show(["Seconds", "Ratio", "Range", "Memory, GB", "First loss"])
    show(compared(pairs))


if __name__ == "__main__":
    main()
