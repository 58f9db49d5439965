"""The memory estimate against the peak resident memory of real runs, on the CPU.

python benchmarks/memory.py ROWS.jsonl [RUN ...]      rows in a known shape; a RUN is overrides, with spaces between
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

RUNS = [
    f"base_model.name=HuggingFaceTB/SmolLM2-{size}-Instruct {adapter}trainer.micro_batch_tokens={tokens}"
    for size in ("135M", "360M")
    for adapter in ("adapter.r=16 ", "")
    for tokens in (512, 2048)
]


def measure(rows: Path, overrides: list[str]) -> tuple[float, float]:
    """Returns the estimate and the peak. It takes two steps, so that the second has the optimizer's state."""
    recipe = {
        "base_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": {"train": {"path": str(rows), "limit": 16}},
        "trainer": {"batch_size": 16, "max_steps": 2, "precision": "fp32"},
        "output_dir": "run",
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "recipe.yaml").write_text(json.dumps(recipe), encoding="utf-8")
        command = [sys.executable, "-m", "ftcli", "train", f"{folder}/recipe.yaml", *overrides]
        with psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) as run:
            peak = _peak(run, Path(folder, "run/run.json"))
        if run.returncode:
            sys.exit(f"{overrides} failed")
        return json.loads(Path(folder, "run/run.json").read_bytes())["memory"]["peak"], peak


def _peak(run: psutil.Popen, state: Path) -> int:
    """Waits for the run, and returns the peak resident memory of its largest process.

    Until `state` exists, the run is loading. The pages of files do not count then, since the system takes those of a
    checkpoint back when it needs them.
    """
    peak = 0
    while run.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for process in (run, *run.children()):
                memory = process.memory_info()
                peak = max(peak, memory.rss if state.exists() else memory.rss - memory.shared)
        time.sleep(0.01)
    return peak


def report(rows: Path, overrides: str) -> None:
    """Prints a run's estimate and peak in gigabytes, and the estimate's error."""
    expected, peak = measure(rows.absolute(), overrides.split())
    print(f"{overrides} | {expected / 1e9:.2f} | {peak / 1e9:.2f} | {expected / peak - 1:+.0%}", flush=True)


if __name__ == "__main__":
    for overrides in sys.argv[2:] or RUNS:
        report(Path(sys.argv[1]), overrides)
