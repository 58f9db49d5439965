"""The settings and rows that TRL's trainers get. It imports no ftcli, so Unsloth's environment can use it."""

import json
from pathlib import Path
from typing import Any

import torch
import trl

from benchmarks.peers.job import Job

# transformers has renamed it within the versions that ftcli supports.
CHECKPOINTING = ("activation" if hasattr(trl.SFTConfig, "activation_checkpointing") else "gradient") + "_checkpointing"


def plain_settings(job: Job, learning_rate: float) -> dict[str, Any]:
    """For any of TRL's configs: a constant rate, with nothing saved, reported or recomputed."""
    return {
        "output_dir": f"{job.folder}/trl",
        "max_steps": job.steps,
        "per_device_train_batch_size": job.micro_batch,
        "learning_rate": learning_rate,
        "lr_scheduler_type": "constant",
        "bf16": job.precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        CHECKPOINTING: False,
    }


def rows(job: Job) -> list[dict[str, Any]]:
    """In the columns that each trainer takes for tokens."""
    if job.trainer == "grpo":
        given = map(json.loads, Path(job.folder, "rows.jsonl").read_bytes().splitlines())
        return [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in given]
    made = []
    for line in Path(job.folder, "tokens.jsonl").read_bytes().splitlines():
        first, *other = sequences = json.loads(line)["sequences"]
        start = first["weights"].index(1) if job.trainer == "dpo" else 0
        if other:
            sides = dict(zip(("chosen_ids", "rejected_ids"), (s["input_ids"][start:] for s in sequences), strict=True))
            made.append(sides | ({"prompt_ids": first["input_ids"][:start]} if start else {}))
        else:
            row = {"input_ids": first["input_ids"], "completion_mask": list(map(int, first["weights"]))}
            made.append(row | ({"prompt": ""} if job.trainer == "gkd" else {}))
    return made


class Tokenised(trl.DPOTrainer):  # type: ignore[misc]
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset  # its own would also score the line break after the stop token
