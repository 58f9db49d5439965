"""What sharding and the settings for long sequences save, on random models. Linux only.

python -m benchmarks.scale shards FOLDER    four ranks on 0.5B parameters: peak memory, and the pause for a save
python -m benchmarks.scale length FOLDER    the memory that a step on one long sequence takes
"""

import ctypes
import json
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from ftcli.build import run as run_builder
from ftcli.build import runner as runner_builder
from ftcli.commands.train import train_on_rank
from ftcli.engines.joining import join
from ftcli.engines.launch import follow_launcher, launch
from ftcli.engines.ranks import Ranks
from ftcli.forward.probe import Probe
from ftcli.forward.verify import VerifyReport
from ftcli.observer import Observer
from ftcli.recipe.load import load_recipe
from ftcli.runs.resume import Request
from ftcli.training.run_writer import RunWriter
from ftcli.training.step import Stepper
from ftcli.training.stopping import StopRequest

HALF_A_BILLION = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 30, "num_attention_heads": 16}
NARROW = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 32, "num_attention_heads": 4}
# Each run's ranks, setting and sequence: 3 times the first, and then 1.7 times that. A short one warms it up.
LENGTHS = ((1, "true", 1536), (1, "offloaded", 4608), (2, "offloaded", 7834))
Found = dict[str, float]


def _gigabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


@contextmanager
def _peak(found: Found, name: str) -> Iterator[None]:
    """The process's own memory, read every few milliseconds. The pages of files that it maps are the system's cache."""
    ctypes.CDLL(None).malloc_trim(0)  # what was freed before is no part of this peak
    seen = [_gigabytes("RssAnon")]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.003):
            seen.append(_gigabytes("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    found[name] = max(found.get(name, 0), max(seen) - found["idle GB"])
    print(name, round(found[name], 3), file=sys.stderr)


@contextmanager
def _growth(found: Found, name: str) -> Iterator[None]:
    """How far the resident memory rises, mapped files included."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _gigabytes("VmRSS")
    yield
    found[name] = _gigabytes("VmHWM") - before


@contextmanager
def _seconds(found: Found, name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    found[name] = found.get(name, 0) + time.perf_counter() - started
    print(name, round(found[name], 2), file=sys.stderr)


def _unchecked(probe: Probe, *_: Any) -> VerifyReport:
    """Skips the self-check, which is not measured. Over gloo each of its many passes takes as long as a step."""
    names = frozenset({"prefix_tree", "cascade", "chunked_head", "sequence_parallel"})
    probe.scorer.optimizations.use(names, is_verified=True)
    return VerifyReport(names)


def _watch_shards(found: Found, ranks: Ranks) -> None:
    save = RunWriter.save_checkpoint

    def saving(writer: RunWriter, step: int) -> None:
        if step == 1:
            with _peak(found, "saving by the first rank GB"), _seconds(found, "pause by the first rank s"):
                save(writer, step, by_first_rank=True)
                ranks.gather(None)
            writer.folder.checkpoints.keep_only([]) if ranks.first else None
            ranks.gather(None)
            writer.saved_step = 0
            with _seconds(found, "pause in parts s"):
                save(writer, step)
            writer.engine.before_update = _seconds(found, "pause in parts s")(writer.engine.before_update)
        elif step == 2:
            writer.checkpointer.finish()
            with _peak(found, "saving GB"):
                save(writer, step)
                writer.checkpointer.finish()
            ranks.gather(None)
            with _peak(found, "resuming GB"):
                writer.checkpointer.restore(writer.folder.checkpoints.path(step), step)

    patch.object(RunWriter, "save_checkpoint", saving).start()
    patch("ftcli.build.runner.verify", _unchecked).start()
    for owner, name in ((run_builder, "load_base"), (runner_builder, "build_engine"), (RunWriter, "save_model")):
        _around(owner, name, lambda *_, name=name: _peak(found, "final model GB" if "save" in name else "loading GB"))
    _around(Stepper, "train", lambda _, step, *__: _seconds(found, f"step {step} s"))


def _around(owner: Any, name: str, context: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    def wrapped(*given: Any) -> Any:
        with context(*given):
            return stock(*given)

    setattr(owner, name, wrapped)


def _on_rank(what: str, folder: Path, overrides: list[str]) -> None:
    follow_launcher()
    recipe = load_recipe(folder / "recipe.yaml", overrides)
    with join(sharded=recipe.engine.type != "ddp") as ranks:
        found = {"idle GB": _gigabytes("RssAnon")}
        if what == "shards":
            _watch_shards(found, ranks)
        else:
            _around(Stepper, "train", lambda _, step, *__: _growth(found, f"step {step} GB"))
        train_on_rank(recipe, Request(overwrite=True), ranks, StopRequest(), Observer())
        by_rank = ranks.gather(found)
        if ranks.first:
            print(overrides, {name: round(max(one[name] for one in by_rank), 3) for name in found}, flush=True)


def _prepare(folder: Path, shape: dict[str, Any], batch_size: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    sizes: Any = {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "max_position_embeddings": 8192} | shape
    model: Any = LlamaForCausalLM
    model = model(LlamaConfig(tie_word_embeddings=True, **sizes)).to(torch.bfloat16)
    print(f"{model.num_parameters():,} parameters", flush=True)
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    recipe = {
        "base_model": "./base",
        "data": {"train": "rows.jsonl", "shuffle": False},
        "preprocessing": {"chat_template": "none"},
        "trainer": {"batch_size": batch_size, "epochs": 1, "precision": "fp32"},
        "output_dir": str(folder / "run"),
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))


def _rows(folder: Path, lengths: tuple[int, ...]) -> str:
    """Writes rows of these lengths, and returns the override that names them."""
    rows = [{"prompt": f"{row}" + " the" * (length - 3), "completion": "a"} for row, length in enumerate(lengths)]
    (path := folder / f"{max(lengths)}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.train={path}"


def main(what: str, folder: Path) -> None:
    """Prints each run's figures: the largest over its ranks."""
    if what == "shards":
        _prepare(folder, HALF_A_BILLION, batch_size=4)
        runs = [(4, [_rows(folder, (128,) * 8), "engine.type=fsdp", "trainer.save_every=1"])]
    else:
        _prepare(folder, NARROW, batch_size=1)
        runs = []
        for count, level, length in LENGTHS:
            settings = [f"trainer.activation_checkpointing={level}", f"engine.sequence_parallel={count}"]
            runs.append((count, [_rows(folder, (64, length)), "adapter.r=4", *settings]))
    for count, overrides in runs:
        launch([sys.executable, "-m", "benchmarks.scale", "rank", what, str(folder), *overrides], count, lambda: None)


if __name__ == "__main__":
    if sys.argv[1] == "rank":
        _on_rank(sys.argv[2], Path(sys.argv[3]), sys.argv[4:])
    else:
        main(sys.argv[1], Path(sys.argv[2]).absolute())
