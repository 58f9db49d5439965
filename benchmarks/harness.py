"""Times five-shot tasks through ftcli and through lm-evaluation-harness's transformers back end, and compares items.

Usage: OMP_NUM_THREADS=1 python -m benchmarks.harness DATA [--tasks NAME ...] [--items N] [--batch-sizes N ...]

DATA has banking77/{train,test}.csv and gsm8k/{train,test}.jsonl. Each task is run with the same shots for every item,
and with shots that are drawn for each. A time is the CPU time from the task's file to its scores, in fp32. It leaves
out the loading of the weights with ftcli's self-check, whose time is printed apart.
"""

import argparse
import csv
import json
import logging
import os
import random
import tempfile
import time
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}

from lm_eval import evaluator
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import ftcli
from ftcli.commands.any_model import open_source
from ftcli.commands.benchmarks.running import run_benchmarks
from ftcli.commands.benchmarks.types import BenchmarkRequest
from ftcli.commands.model_source import Model, open_model
from ftcli.recipe.trainers import Precision

SHOTS = 5
# By task: the items, and the harness's batch sizes to try.
SIZES = {"choices": (8, [1, 4]), "letters": (12, [4]), "topics": (24, [4, 12]), "gsm8k": (8, [8])}
_TICKET = "Message: {{text}}\nTopic:"
_LETTERED = "Message: {{text}}\n{% for c in choices %}{{'ABCD'[loop.index0]}}. {{c}}\n{% endfor %}Answer:"
_CHOICE = {"output_type": "multiple_choice", "doc_to_target": "label"}
TASKS: dict[str, dict[str, Any]] = {
    # Four topics to choose among, each of several tokens, as in ARC or HellaSwag.
    "choices": _CHOICE | {"doc_to_text": _TICKET, "doc_to_choice": "choices"},
    # The same as letters, as in MMLU. The harness, too, scores choices of one token in a single pass.
    "letters": _CHOICE | {"doc_to_text": _LETTERED, "doc_to_choice": list("ABCD")},
    # The topic is written, in a few tokens, as in TriviaQA.
    "topics": {
        "doc_to_text": _TICKET,
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 32},
    },
    "gsm8k": {
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["Question:"], "max_gen_toks": 256},
    },
}


def tickets(path: Path) -> list[dict[str, Any]]:
    """Returns Banking77's rows in a random order, each with its topic among three others."""
    rng = random.Random(0)
    with path.open(newline="", encoding="utf-8") as file:
        rows = [(row["text"].strip(), row["category"].replace("_", " ")) for row in csv.DictReader(file)]
    topics = sorted({topic for _, topic in rows})
    docs = []
    for text, topic in rng.sample(rows, len(rows)):
        choices = rng.sample([other for other in topics if other != topic], 3)
        label = rng.randrange(4)
        docs.append({"text": text, "choices": [*choices[:label], topic, *choices[label:]], "label": label})
    return docs


def write_task(folder: Path, data: Path, name: str, sampler: str) -> Path:
    """Writes a task's file and its rows, and loads it once, so that neither side pays for `datasets`' cache."""
    files = {split: data / "gsm8k" / f"{split}.jsonl" for split in ("train", "test")}
    if name != "gsm8k":
        files = {split: folder / f"{name}_{sampler}_{split}.jsonl" for split in files}
        for split, file in files.items():
            file.write_text("".join(json.dumps(doc) + "\n" for doc in tickets(data / "banking77" / f"{split}.csv")))
    source = {"data_files": {split: str(file) for split, file in files.items()}, "cache_dir": str(folder / "cache")}
    common = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    shots = {"fewshot_split": "train", "fewshot_config": {"sampler": sampler}, "num_fewshot": SHOTS}
    path = folder / f"{name}_{sampler}.yaml"
    path.write_text(yaml.safe_dump(common | shots | TASKS[name]))
    TaskManager(include_defaults=False).load([str(path)])
    return path


def in_fp32(name: str) -> Model:
    """Returns a model as `evaluate` gets it, but in fp32 on any machine."""
    source = open_source(name, None, ftcli.Observer())
    recipe = source.recipe.updated("trainer", precision=Precision.FP32, micro_batch_tokens=2048)
    return open_model(replace(source, recipe=recipe))


def with_harness(model: Any, task: Path, items: int, batch_size: int) -> tuple[float, list[Any]]:
    """Returns the seconds that the harness takes, and its samples."""
    model.batch_size_per_gpu = batch_size
    started = time.process_time()
    # The harness would also list the installed packages, which takes seconds and is no part of the scoring.
    with patch.object(evaluator, "add_env_info"), redirect_stderr(StringIO()):
        manager = TaskManager(include_defaults=False)
        found = evaluator.simple_evaluate(model, tasks=[str(task)], limit=items, task_manager=manager)
    (samples,) = found["samples"].values()
    return time.process_time() - started, samples


def agreement(rows: list[dict[str, Any]], samples: list[Any]) -> str:
    """Says on how many items both sides give the same answer and scores, and how far log-probabilities differ."""
    same = 0
    gaps = []
    for row, sample in zip(rows, samples, strict=True):
        responses = [response for (response,) in sample["resps"]]
        is_same = all(row[f"ours_{metric}"] == sample[metric] for metric in sample["metrics"])
        if "ours_answer" in row:
            is_same = is_same and [row["ours_answer"]] == responses
        else:
            gaps += [abs(ours - theirs) for ours, (theirs, _) in zip(row["ours_log_probs"], responses, strict=True)]
        same += is_same
    return f"{same} of {len(rows)} items the same" + (f", log-probabilities within {max(gaps):.0e}" if gaps else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["choices", "topics"])
    parser.add_argument("--samplers", nargs="+", choices=["first_n", "default"], default=["first_n", "default"])
    parser.add_argument("--items", type=int)
    parser.add_argument("--batch-sizes", nargs="+", type=int)
    options = parser.parse_args()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        ours = in_fp32(options.model)
        started = time.process_time()
        runner = ours.load(ftcli.Observer())
        loaded = time.process_time()
        theirs = HFLM(options.model, device="cpu", dtype="float32")
        print(
            f"Loading: ftcli {loaded - started:.1f} s with its self-check, harness {time.process_time() - loaded:.1f} s"
        )
        for name in options.tasks:
            items = options.items or SIZES[name][0]
            for sampler in options.samplers:
                task = write_task(Path(scratch), options.data.absolute(), name, sampler)
                request = BenchmarkRequest([str(task)], limit=items)
                started = time.process_time()
                with patch.object(Model, "load", return_value=runner):
                    _, rows = run_benchmarks([("ours", ours)], request, ftcli.Observer())
                seconds = time.process_time() - started
                print(f"{name}, {'fixed' if sampler == 'first_n' else 'random'} shots: ftcli {seconds:.1f} s")
                for size in options.batch_sizes or SIZES[name][1]:
                    peer, samples = with_harness(theirs, task, items, size)
                    ratio = f"{peer / seconds:.1f} times as long"
                    print(
                        f"  harness, batch size {size}: {peer:.1f} s, {ratio}; {agreement(rows, samples)}", flush=True
                    )


if __name__ == "__main__":
    main()
