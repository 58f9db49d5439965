"""What the benchmark trains: the models' shapes, the workloads, and the cases that pair the two."""

import json
import sys
from dataclasses import asdict, dataclass, replace
from math import inf
from pathlib import Path
from typing import Any

LONGEST = 1 << 18  # tokens in a row. An 8B model's offloaded activations then take 77 GB of the host's memory
OPERATIONS = "operations.json"  # in a model's folder: those of a forward pass, for a token and for a scored token


@dataclass(frozen=True)
class Shape:
    """A published model's architecture, and what the scheduler sets aside to train it with LoRA."""

    family: str
    config: dict[str, Any]
    weights_gb: float  # with the CUDA context
    peer_step_gb: float  # what a peer's step adds to that
    peer_pass_tokens: int  # the most in a peer's micro-batch, which then fits without activation checkpointing


def _sizes(width: int, mlp: int, layers: int, heads: int, key_heads: int, head: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head,
        "vocab_size": vocabulary,
    }


_TIED = {"tie_word_embeddings": True}
_LLAMA_3_2_1B = _sizes(2048, 8192, 16, 32, 8, 64, 128256) | _TIED
_QWEN3_8B = _sizes(4096, 12288, 36, 32, 8, 128, 151936)
_QWEN3_30B_A3B_CUT = _sizes(2048, 6144, 8, 32, 4, 128, 151936)  # 8 of its 48 layers
_QWEN3_30B_A3B_CUT |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN3_5_2B = _sizes(2048, 6144, 24, 8, 2, 256, 248320) | _TIED
_QWEN3_5_2B |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
_QWEN3_5_2B |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
SHAPES = {
    "1b": Shape("llama", _LLAMA_3_2_1B, weights_gb=3.5, peer_step_gb=18, peer_pass_tokens=8192),
    "8b": Shape("qwen3", _QWEN3_8B, weights_gb=18, peer_step_gb=34, peer_pass_tokens=4096),
    "experts": Shape("qwen3_moe", _QWEN3_30B_A3B_CUT, weights_gb=16, peer_step_gb=30, peer_pass_tokens=8192),
    "hybrid": Shape("qwen3_5_text", _QWEN3_5_2B, weights_gb=5, peer_step_gb=40, peer_pass_tokens=8192),
}
_TINY = _sizes(64, 128, 2, 4, 2, 16, 2048) | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_TINY |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_TINY |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


def model_config(model: str, rehearse: bool) -> dict[str, Any]:
    """Returns the arguments of a shape's config. A rehearsal keeps the family and shrinks every size."""
    config = dict(SHAPES[model].config)
    if rehearse:
        config = {key: _TINY.get(key, value) for key, value in config.items()}
        if model == "hybrid":
            config["layer_types"] = ["linear_attention", "full_attention"]
    return config | {"max_position_embeddings": LONGEST, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@dataclass(frozen=True)
class Workload:
    """Rows for a few steps. Training goes through them again and again, always in the same order."""

    trainer: str
    source: str  # a file in the data folder
    batch_size: int
    epoch_steps: int = 4
    row_tokens: int = 0  # the length of the rows that are cut from a source of plain text
    sample_tokens: int = 0  # for grpo
    is_context: bool = False  # it shows that a long row fits: a short row to warm up on, and then that row, once

    def shrunk(self) -> "Workload":
        """Returns the workload for a rehearsal."""
        return replace(
            self,
            batch_size=min(self.batch_size, 2),
            epoch_steps=min(self.epoch_steps, 2),
            row_tokens=self.row_tokens and max(128, self.row_tokens // 256),
            sample_tokens=self.sample_tokens // 32,
        )


_TEXT = "tinyshakespeare/input.txt"
_CONTEXTS = {f"{length >> 10}k": length for length in (1 << 15, 1 << 17, LONGEST)}
WORKLOADS = {
    "short": Workload("sft", "workloads/sft-dolly.jsonl", batch_size=16),
    "long": Workload("sft", _TEXT, batch_size=8, epoch_steps=2, row_tokens=2048),
    "prefix": Workload("sft", "workloads/sft-banking.jsonl", batch_size=32, epoch_steps=2),
    "pairs": Workload("dpo", "workloads/pairs-orca.jsonl", batch_size=16, epoch_steps=2),
    "prompts": Workload("grpo", "gsm8k/train.jsonl", batch_size=32, epoch_steps=1, sample_tokens=256),
    **{
        name: Workload("sft", _TEXT, 1, epoch_steps=2, row_tokens=length, is_context=True)
        for name, length in _CONTEXTS.items()
    },
}
MAIN_JOB_ROWS = "banking77/train.csv"
SOURCES = sorted({MAIN_JOB_ROWS, *(workload.source for workload in WORKLOADS.values())})


# Further jobs of ftcli, with their names in the tables. A race times a pass with and without each optimization.
VARIANTS = {"uncompiled": "ftcli, not compiled", "fp8": "ftcli, FP8", "race": "ftcli's race"}


@dataclass(frozen=True)
class Case:
    """A model and a workload that every tool trains."""

    model: str
    workload: str
    ftcli_gb: float  # what the scheduler sets aside for ftcli: a little over its estimate on an 80 GB GPU
    method: str = "lora"  # or qlora, or full
    variants: tuple[str, ...] = ()  # of VARIANTS

    @property
    def is_context(self) -> bool:
        return WORKLOADS[self.workload].is_context


CASES = {
    "1b-short": Case("1b", "short", 11, variants=("uncompiled", "race")),
    "1b-long": Case("1b", "long", 18),
    "1b-prefix": Case("1b", "prefix", 8, variants=("race",)),
    "1b-pairs": Case("1b", "pairs", 17),
    "8b-long": Case("8b", "long", 69, variants=("uncompiled", "race", "fp8")),
    "8b-short": Case("8b", "short", 42),
    "8b-prefix": Case("8b", "prefix", 28),
    "8b-pairs": Case("8b", "pairs", 66),
    "qlora": Case("8b", "long", 59, "qlora", ("race",)),
    "full": Case("1b", "long", 42, "full", ("fp8",)),
    "grpo": Case("1b", "prompts", 18),
    "experts": Case("experts", "long", 30, variants=("race",)),
    "hybrid": Case("hybrid", "long", 38),
    **{f"context-{name}": Case("8b", name, inf, "qlora") for name in _CONTEXTS},
}


@dataclass(frozen=True)
class Task:
    """What a job's process is told, as JSON on its command line."""

    scratch: str  # the folder with the models and the rows
    rehearse: bool  # with tiny models and few rows
    on_gpu: bool
    gpu_bytes: int
    subject: str = ""  # the name of a case, or of a shape or a folder to prepare
    variant: str = ""  # for ftcli
    checkpointing: bool = False  # for a peer
    has_whole_gpu: bool = False

    @classmethod
    def from_command_line(cls) -> "Task":
        return cls(**json.loads(sys.argv[1]))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def case(self) -> Case:
        return CASES[self.subject]

    @property
    def workload(self) -> Workload:
        return self.sized(WORKLOADS[self.case.workload])

    @property
    def precision(self) -> str:
        return "bf16" if self.on_gpu else "fp32"

    def sized(self, workload: Workload) -> Workload:
        return workload.shrunk() if self.rehearse else workload

    def model_folder(self, model: str) -> Path:
        return Path(self.scratch, "models", model)

    def workload_folder(self, workload: str) -> Path:
        """Returns the folder with rows.jsonl, and with tokens.jsonl unless the workload is sampled."""
        return Path(self.scratch, "workloads", workload)
