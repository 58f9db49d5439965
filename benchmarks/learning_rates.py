"""Trains real tasks at several learning rates, and prints each run's evaluation loss and cost.

Usage: OMP_NUM_THREADS=1 python -m benchmarks.learning_rates DATA OUT TASK MODEL RATE,RATE,... [--full] [OVERRIDE ...]

A rate may be `auto`. Each run stays in OUT, so `ftcli evaluate --against` can give the noise between two of them.
The cost is the CPU time from the recipe to the saved model. The drift is not measured, and nor is step 0 evaluated.

DATA has banking77/{train,test}.csv, clinc/{train,test}.jsonl (text and intent), e2e/{devset,testset_w_refs}.csv,
gsm8k/{train,test}.jsonl and polite_dpo/instruction-data-with-preference.json.
"""

import argparse
import json
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml

from ftcli.cli.app import app
from ftcli.training.loop import Run

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
_POLITE = "polite_dpo/instruction-data-with-preference.json"
_BANKING = ("banking77/train.csv", "banking77/test.csv")
_CLINC = ("clinc/train.jsonl", "clinc/test.jsonl")
# By task: the trainer, the files to train and to evaluate on, and the columns.
TASKS: dict[str, tuple[str, tuple[str, ...], dict[str, str]]] = {
    "banking": ("sft", _BANKING, {"prompt": "{text}", "completion": "{category}"}),
    "clinc": ("sft", _CLINC, {"prompt": "{text}", "completion": "{intent}"}),
    "e2e": ("sft", ("e2e/devset.csv", "e2e/testset_w_refs.csv"), {"prompt": "{mr}", "completion": "{ref}"}),
    "gsm8k": ("sft", ("gsm8k/train.jsonl", "gsm8k/test.jsonl"), {"prompt": "{question}", "completion": "{answer}"}),
    "instructions": ("sft", (_POLITE,), {"prompt": "{instruction} {input}", "completion": "{output}"}),
    "preferences": (
        "dpo",
        (_POLITE,),
        {"prompt": "{instruction} {input}", "chosen": "{chosen}", "rejected": "{rejected}"},
    ),
    "banking-head": ("classify", _BANKING, {"prompt": "{text}", "label": "{category}"}),
    "clinc-head": ("classify", _CLINC, {"prompt": "{text}", "label": "{intent}"}),
}


def recipe_for(data: Path, task: str, model: str, is_full: bool, evaluation_rows: int) -> dict[str, Any]:
    """Returns the task's recipe. Without a file to evaluate on, rows are held out."""
    trainer, files, columns = TASKS[task]
    evaluation = {"path": str(data / files[1]), "limit": evaluation_rows} if files[1:] else evaluation_rows
    recipe: dict[str, Any] = {
        "base_model": MODELS[model],
        "adapter": None if is_full else {"type": "lora"},
        "data": {"train": str(data / files[0]), "eval": evaluation, **columns},
        "trainer": {"type": trainer, "precision": "fp32", "save_every": None},
    }
    if trainer != "classify":
        recipe["trainer"]["measure_drift"] = False
    return recipe


def train(recipe: dict[str, Any], folder: Path, overrides: list[str]) -> str:
    """Trains in this process, and returns a line with the run's last evaluation and its cost."""
    path = folder.with_name(f"{folder.name}.yaml")
    path.write_text(yaml.safe_dump(recipe), encoding="utf-8")
    evaluate = Run.evaluate
    started = time.process_time()
    with (
        folder.with_name(f"{folder.name}.log").open("w", encoding="utf-8") as log,
        redirect_stdout(log),
        redirect_stderr(log),
        patch.object(Run, "evaluate", lambda run, step: step > 0 and evaluate(run, step)),
    ):
        app(["train", str(path), *overrides, f"output_dir={folder}", "--overwrite"], standalone_mode=False)
    seconds = time.process_time() - started
    metrics = folder / "metrics.jsonl"
    lines = map(json.loads, metrics.read_text(encoding="utf-8").splitlines() if metrics.exists() else [])
    evaluations = [line for line in lines if line["split"] == "eval"]
    if not evaluations:
        return f"failed; see {log.name}"
    shown = [f"{name} {evaluations[-1][name]:.4f}" for name in ("loss", "accuracy") if name in evaluations[-1]]
    return f"{', '.join(shown)}, {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("rates")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--full", action="store_true", help="tune every weight, and not a LoRA adapter")
    parser.add_argument("--evaluation-rows", type=int, default=200)
    options = parser.parse_intermixed_args()
    options.out.mkdir(parents=True, exist_ok=True)
    recipe = recipe_for(options.data.absolute(), options.task, options.model, options.full, options.evaluation_rows)
    for rate in options.rates.split(","):
        name = "_".join([options.task, options.model, "full" if options.full else "lora", rate])
        result = train(recipe, options.out.absolute() / name, [*options.overrides, f"optimizer.learning_rate={rate}"])
        print(f"{name}: {result}", flush=True)


if __name__ == "__main__":
    main()
