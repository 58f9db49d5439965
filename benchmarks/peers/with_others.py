"""One sft or dpo run of Axolotl, LLaMA-Factory or ms-swift, in that tool's own environment.

Each gets the conversations that ftcli trains on, and tokenises them itself.
"""

import json
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.job import LEARNING_RATE, RANK, RECORDS, Clock, Job
from benchmarks.peers.timing import time_the_trainer

_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"  # which its template would add
_LONGEST = 2048
Row = dict[str, Any]


def conversations(job: Job) -> list[Row]:
    """The rows of the run's steps, each with its system message."""
    folder = Path(job.folder)
    lines = (folder / "rows.jsonl").read_bytes().splitlines()
    used = [json.loads(line)["source"] for line in (folder / "tokens.jsonl").read_bytes().splitlines()]
    rows = [json.loads(lines[int(source.rpartition(":")[2]) - 1]) for source in used[: RECORDS * job.steps]]
    for row in rows:
        if row["prompt"][0]["role"] != "system":
            row["prompt"].insert(0, {"role": "system", "content": _SYSTEM})
    return rows


def _saved(job: Job, name: str, value: Any) -> str:
    (path := Path(job.folder, job.tool, name)).parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(json.dumps, value)) if name.endswith(".jsonl") else json.dumps(value))
    return str(path)


def _messages(job: Job) -> list[Row]:
    """As OpenAI's format has them; a pair's answers are apart."""
    if job.trainer == "sft":
        return [{"messages": row["prompt"] + row["completion"]} for row in conversations(job)]
    pairs = conversations(job)
    return [{"messages": row["prompt"], "chosen": row["chosen"][0], "rejected": row["rejected"][0]} for row in pairs]


def _trainer_arguments(job: Job) -> dict[str, Any]:
    return {
        "output_dir": f"{job.folder}/{job.tool}/run",
        "max_steps": job.steps,
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": RECORDS // job.micro_batch,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "bf16": job.precision == "bf16",
        "fp16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def axolotl(job: Job) -> None:
    on_gpu = torch.cuda.is_available()
    data = {"path": _saved(job, "rows.jsonl", _messages(job)), "ds_type": "json", "split": "train"}
    common = _trainer_arguments(job)
    config = {
        key: common[key] for key in common.keys() - {"per_device_train_batch_size", "lr_scheduler_type", "report_to"}
    }
    config |= {
        "base_model": job.model,
        "datasets": [data | {"type": "chat_template" if job.trainer == "sft" else "chat_template.default"}],
        "dataset_prepared_path": f"{job.folder}/{job.tool}/prepared",
        "dataset_num_proc": 1,
        "rl": "dpo" if job.trainer == "dpo" else None,
        "adapter": "lora",
        "lora_r": RANK,
        "lora_alpha": 2 * RANK,
        "lora_dropout": 0.0,
        "lora_target_linear": True,
        **{f"lora_{part}_kernel": on_gpu for part in ("mlp", "qkv", "o")},
        "sequence_len": _LONGEST,
        "pad_to_sequence_len": False,
        "sample_packing": False,
        "attn_implementation": "sdpa",
        "micro_batch_size": job.micro_batch,
        "lr_scheduler": "constant",
        "warmup_steps": 0,
        "optimizer": "adamw_torch_fused",
        "gradient_checkpointing": job.checkpointing,
    }
    import_module("axolotl.cli.train").do_cli(_saved(job, "config.yaml", config))


def _stored_in_fp32(job: Job) -> str:
    """LLaMA-Factory computes in the type that the model is stored in."""
    folder = f"{job.folder}/{job.tool}/model"
    AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32).save_pretrained(folder)
    AutoTokenizer.from_pretrained(job.model).save_pretrained(folder)
    return folder


def llamafactory(job: Job) -> None:
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    columns = {name: name for name in _messages(job)[0]}
    source = {"file_name": _saved(job, "rows.jsonl", _messages(job)), "formatting": "sharegpt", "columns": columns}
    described = {"rows": source | {"tags": tags | {"system_tag": "system"}, "ranking": job.trainer == "dpo"}}
    arguments = _trainer_arguments(job) | {
        "model_name_or_path": _stored_in_fp32(job) if job.precision == "fp32" else job.model,
        "stage": job.trainer,
        "do_train": True,
        "dataset": "rows",
        "dataset_dir": str(Path(_saved(job, "dataset_info.json", described)).parent),
        "template": "smollm2",
        "cutoff_len": _LONGEST,
        "finetuning_type": "lora",
        "lora_rank": RANK,
        "lora_alpha": 2 * RANK,
        "lora_target": "all",
        "disable_gradient_checkpointing": not job.checkpointing,
        "overwrite_output_dir": True,
    }
    import_module("llamafactory.train.tuner").run_exp(arguments)


def swift(job: Job) -> None:
    rows = _messages(job)
    if job.trainer == "dpo":
        rows = [
            {"messages": [*r["messages"], r["chosen"]], "rejected_response": r["rejected"]["content"]} for r in rows
        ]
    arguments = _trainer_arguments(job) | {
        "model": job.model,
        "model_type": "llama",
        "template": "chatml",
        "check_model": False,  # or it asks ModelScope
        "use_hf": True,
        "dataset": _saved(job, "rows.jsonl", rows),
        "max_length": _LONGEST,
        "torch_dtype": "bfloat16" if job.precision == "bf16" else "float32",
        "tuner_type": "lora",
        "lora_rank": RANK,
        "lora_alpha": 2 * RANK,
        "lora_dropout": 0,
        "target_modules": "all-linear",
        "gradient_checkpointing": job.checkpointing,
        "dataloader_num_workers": 0,
    }
    words = [word for key, value in arguments.items() for word in (f"--{key}", str(value))]
    pipelines = import_module("swift.pipelines")
    if job.trainer == "dpo":
        pipelines.rlhf_main([*words, "--rlhf_type", "dpo"])
    else:
        pipelines.sft_main(words)


if __name__ == "__main__":
    clock = Clock()
    time_the_trainer(clock)
    tools: dict[str, Callable[[Job], None]] = {tool.__name__: tool for tool in (axolotl, llamafactory, swift)}
    job = clock.job
    sys.argv[1:] = []  # some of them read it
    tools[job.tool](job)
