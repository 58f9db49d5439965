"""The anonymous memory of `ftcli export`, for a LoRA run on a random 1B Llama in bf16 and 500 MB shards. Linux only.

python benchmarks/export_memory.py FOLDER [VOCABULARY [OVERRIDE ...]]      FOLDER keeps the model and the run
"""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from ftcli.commands.doctor import random_models

FTCLI = [sys.executable, "-m", "ftcli"]


def train(folder: Path, vocabulary: int, overrides: list[str]) -> None:
    """One step, which is enough to give the adapter an effect."""
    if not (base := folder / "base").exists():
        config = random_models.llama("1b")
        config.vocab_size = vocabulary
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(base, max_shard_size="500MB")
        random_models.byte_tokenizer().save_pretrained(base)
    (folder / "rows.jsonl").write_text('{"prompt": "Hi", "completion": "Hello"}\n', encoding="utf-8")
    recipe = {
        "base_model": "./base",
        "adapter": {"r": 16},
        "data": {"train": "rows.jsonl"},
        "trainer": {"max_steps": 1, "precision": "bf16"},
        "optimizer": {"warmup": 0},
        "output_dir": "run",
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe), encoding="utf-8")
    subprocess.run([*FTCLI, "train", folder / "recipe.yaml", *overrides], check=True)


def peak_anonymous_bytes(command: list[str]) -> int:
    """Read every 2 ms. Pages of files are not counted, since the system can take them back."""
    peak = 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text(encoding="utf-8")
                peak = max(peak, 1024 * int(status.partition("RssAnon:")[2].split()[0]))
            time.sleep(0.002)
    if process.returncode:
        sys.exit("The export failed.")
    return peak


if __name__ == "__main__":
    home = Path(sys.argv[1]).absolute()
    train(home, int(sys.argv[2]) if sys.argv[2:] else 49152, sys.argv[3:])
    found = peak_anonymous_bytes([*FTCLI, "export", str(home / "run"), "--shard-size", "500MB", "--overwrite"])
    print(f"{found / 1e9:.2f} GB at the peak")
