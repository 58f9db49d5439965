"""LoRA on a random hybrid of about 100M parameters, on the prefix tree and on padded rows.

python -m benchmarks.hybrid FOLDER    with FOLDER as for `make bench`
"""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.without import without
from ftcli.commands.doctor.speed import peak_memory
from ftcli.commands.train import train_on_rank
from ftcli.engines.joining import join
from ftcli.observer import Observer
from ftcli.recipe.load import load_recipe
from ftcli.runs.resume import Request
from ftcli.training.stopping import StopRequest

# Qwen3.5's proportions: three Gated DeltaNet layers to one of attention, and heads 128 wide.
_QWEN_3_5: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 20,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}


def save_hybrid(folder: Path) -> int:
    """Returns its number of parameters."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **_QWEN_3_5))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    return int(model.num_parameters())


def train(recipe: Path, layout: str) -> dict[str, float]:
    """In a process of its own. The self-check keeps padded rows if it is offered nothing faster."""
    padded = without(["prefix_tree", "token_dedup"] if layout == "padded" else [])
    with padded, join(sharded=False) as ranks:
        outcome = train_on_rank(load_recipe(recipe, []), Request(overwrite=True), ranks, StopRequest(), Observer())
    assert outcome.state.layout == layout
    steps = outcome.history.steps
    memory = {"peak": peak_memory(ranks.device), "estimate": outcome.state.memory["total"]}
    return {"seconds": sum(step["seconds"] for step in steps), "loss": steps[-1]["loss"], **memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--only", nargs="+", default=["sft-banking", "sft-dolly"])
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{save_hybrid(Path(scratch, 'model')):,} parameters")
        for workload in asked.only:
            recipe = Path(scratch, "recipe.yaml")
            data = {"train": str(asked.data.absolute() / f"workloads/{workload}.jsonl"), "shuffle": False}
            precision = "bf16" if torch.cuda.is_available() else "fp32"
            trainer = {"batch_size": asked.batch_size, "max_steps": 2, "precision": precision}
            sections = {"base_model": "model", "adapter": {"r": 16}, "data": data, "trainer": trainer}
            recipe.write_text(json.dumps(sections | {"output_dir": "run"}))
            ratios = []
            for _ in range(asked.pairs):
                results = {}
                for layout in ("tree", "padded"):
                    with ProcessPoolExecutor(1, get_context("spawn")) as process:
                        results[layout] = process.submit(train, recipe, layout).result()
                print(workload, results, flush=True)
                ratios.append(results["padded"]["seconds"] / results["tree"]["seconds"])
            print(f"{workload}: {median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})", flush=True)


if __name__ == "__main__":
    main()
