"""Counts the padding that CUDA graphs add to each workload of the GPU benchmark, and the graphs that it needs.

python -m benchmarks.padding DATA

It needs no GPU. The rows are all those of each workload's file, shuffled, with SmolLM2's tokenizer and template.
"""

import json
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from transformers import AutoTokenizer

import ftcli
from benchmarks.gpu.cases import WORKLOADS, Workload
from benchmarks.gpu.prepare_rows import passages
from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import Packer
from ftcli.forward.attention.plan import AttentionKind, AttentionPlan
from ftcli.forward.replay import padded_size

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STEPS = 200
_KIND = AttentionKind(((32, 64), (8, 64), (8, 64)), torch.bfloat16, 0.125, None, None, False)
_CPU = torch.device("cpu")


def examples_of(workload: Workload, source: Path, folder: Path) -> list[Example]:
    """Returns the workload's rows as ftcli tokenises them."""
    if workload.row_tokens:
        rows = passages(source.read_text(), replace(workload, epoch_steps=8), AutoTokenizer.from_pretrained(_MODEL))
        source = folder / "rows.jsonl"
        source.write_text("\n".join(map(json.dumps, rows)))
    recipe = {"base_model": _MODEL, "data": {"train": str(source)}, "trainer": {"type": workload.trainer}}
    dump = folder / "tokens.jsonl"
    ftcli.preprocess(recipe | {"output_dir": str(folder / "run")}, dump=dump, observer=ftcli.Observer())
    sequences = (json.loads(line)["sequences"] for line in dump.read_bytes().splitlines())
    return [
        Example("", tuple(TokenSequence.of(each["input_ids"], each["weights"]) for each in row)) for row in sequences
    ]


def measure(examples: list[Example], batch_size: int) -> str:
    """Packs random steps into micro-batches of 8,192 tokens, and returns the rest of a row of the table."""
    packer = Packer("tree", 8192, evens_sizes=True)
    rng = np.random.RandomState(0)
    tokens = padding = 0
    graphs = set()
    kernels: Counter[str] = Counter()
    for _ in range(_STEPS):
        step = [examples[row] for row in rng.choice(len(examples), batch_size, replace=False)]
        for batch in map(packer.batch, packer.cut(step)):
            assert batch.positions is not None and batch.ends is not None
            size = padded_size(len(batch.ends))
            plan = AttentionPlan(batch.positions, batch.ends, frozenset({"cudnn", "flash2", "flex"}), static_size=size)
            kernel = plan.kernel_for(_KIND, _CPU)
            tables = tree_leaves(plan.tables(kernel, None, _CPU))
            graphs.add((size, kernel, *(getattr(table, "shape", table) for table in tables)))
            kernels[kernel] += 1
            tokens += size
            padding += size - len(batch.ends)
    shares = ", ".join(f"{kernel} {count / kernels.total():.0%}" for kernel, count in kernels.most_common())
    return f"{padding / tokens:.1%} | {len(graphs)} | {shares} |"


def main(data: Path) -> None:
    print(f"| Workload | Padding | Graphs in {_STEPS} steps | Attention |\n|---|---|---|---|")
    for name in ("short", "long", "prefix", "pairs"):
        workload = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as folder:
            examples = examples_of(workload, data.absolute() / workload.source, Path(folder))
        print(f"| {name} | {measure(examples, workload.batch_size)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
