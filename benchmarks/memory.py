"""The memory estimate against the peak resident memory of real runs, on the CPU.

python benchmarks/memory.py ROWS.jsonl [RUN ...]      rows in a known shape; a RUN is overrides, with spaces between
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

RUNS = [
    f"base_model.name=HuggingFaceTB/SmolLM2-{size}-Instruct {adapter}trainer.micro_batch_tokens={tokens}"
    for size in ("135M", "360M")
    for adapter in ("adapter.r=16 ", "")
    for tokens in (512, 2048)
]


def measure(rows: Path, overrides: list[str]) -> tuple[float, float]:
    """Two steps on the same rows, so that the second has the optimizer's state. Of several ranks, the largest."""
    recipe = {
        "base_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": {"train": {"path": str(rows), "limit": 16}},
        "trainer": {"batch_size": 16, "max_steps": 2, "precision": "fp32"},
        "output_dir": "run",
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "recipe.yaml").write_text(json.dumps(recipe), encoding="utf-8")
        command = [sys.executable, "-m", "ftcli", "train", f"{folder}/recipe.yaml", *overrides]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) as run:
            _, status, usage = os.wait4(run.pid, 0)
        if status:
            sys.exit(f"{overrides} failed")
        return json.loads(Path(folder, "run/run.json").read_bytes())["memory"]["total"], usage.ru_maxrss * 1024


if __name__ == "__main__":
    for overrides in sys.argv[2:] or RUNS:
        expected, peak = measure(Path(sys.argv[1]).absolute(), overrides.split())
        print(f"{overrides} | {expected / 1e9:.2f} | {peak / 1e9:.2f} | {expected / peak - 1:+.0%}", flush=True)
