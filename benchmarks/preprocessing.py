"""Times the dry run on 100,000 and 1,000,000 chat rows, cold and warm, and TRL's preparation of the 100,000.

python benchmarks/preprocessing.py DATA    # DATA holds gsm8k/train.jsonl and workloads/sft-dolly.jsonl
"""

import json
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = (100_000, 1_000_000)


def write_rows(data: Path, path: Path, count: int) -> None:
    """Chats of one to three real exchanges. Each text is numbered, so that no two messages are the same."""
    with (data / "gsm8k/train.jsonl").open() as sums, (data / "workloads/sft-dolly.jsonl").open() as tasks:
        pairs = [(row["question"], row["answer"]) for row in map(json.loads, sums)]
        pairs += [(row["prompt"][-1]["content"], row["completion"][0]["content"]) for row in map(json.loads, tasks)]
    draw = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            exchanges = draw.sample(pairs, draw.choices([1, 2, 3], [7, 2, 1])[0])
            texts = [item for pair in exchanges for item in zip(("user", "assistant"), pair, strict=True)]
            messages = [{"role": role, "content": f"{text} ({number})"} for role, text in texts]
            file.write(json.dumps({"messages": messages}) + "\n")


def measure(command: list[str], folder: Path) -> tuple[float, float, str]:
    """Seconds; the peak, in GB, of the memory of the process and its workers (shared pages count once); stdout."""
    caches = {"FTCLI_CACHE": str(folder / "cache"), "HF_DATASETS_CACHE": str(folder / "datasets")}
    quiet = {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    }
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(command, env=os.environ | caches | quiet, stdout=output, stderr=errors, cwd=folder)
        while process.poll() is None:
            with suppress(psutil.Error, psutil.TimeoutExpired):
                peak = max(peak, sum(one.memory_full_info().pss for one in (process, *process.children(True))))
                process.wait(0.5)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if not (said := output.read()):
            sys.exit(errors.read())
        return seconds, peak / 1e9, said


def prepare_with_trl(rows: str, answers_only: bool) -> None:
    """Prints the seconds from the file to a ready trainer, without imports. The model is too small to count."""
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, num_hidden_layers=1))
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "max_length": None}
    config = SFTConfig(
        "trl", dataset_num_proc=len(os.sched_getaffinity(0)), assistant_only_loss=answers_only, **options
    )
    started = time.perf_counter()
    dataset = load_dataset("json", data_files=rows, split="train")
    SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    print(time.perf_counter() - started)


def main(data: Path, sizes: list[int]) -> None:
    for size in sizes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_rows(data, folder / "rows.jsonl", size)
            (folder / "recipe.yaml").write_text(f"base_model: {MODEL}\ndata: {{train: rows.jsonl}}\n")
            for state in ("cold", "warm"):
                seconds, peak, said = measure(
                    [sys.executable, "-m", "ftcli", "preprocess", "recipe.yaml", "--json"], folder
                )
                tokens = json.loads(said)["train"]["tokens"]
                print(f"ftcli, {state}: {size:,} rows, {tokens:,} tokens, {seconds:.1f} s, {peak:.2f} GB", flush=True)
            for loss in ("answers", "everything") if size == SIZES[0] else ():
                (folder / loss).mkdir()
                command = [sys.executable, os.path.abspath(__file__), "--trl", str(folder / "rows.jsonl"), loss]
                seconds, peak, said = measure(command, folder / loss)
                inside = float(said.split()[-1])
                print(f"TRL, loss on {loss}: {seconds:.1f} s ({inside:.1f} s after imports), {peak:.2f} GB", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--trl":
        prepare_with_trl(sys.argv[2], sys.argv[3] == "answers")
    else:
        main(Path(sys.argv[1]), list(map(int, sys.argv[2:])) or list(SIZES))
