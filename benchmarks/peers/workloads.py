"""The workloads, and the files that each tool is given for one."""

import json
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file

import ftcli
from benchmarks.peers.job import GROUP, LEARNING_RATE, RANK, RECORDS, SAMPLE_TOKENS, Job


class Workload(NamedTuple):
    trainer: str
    rows: str
    steps: int  # unless --steps says otherwise; one of a long workload takes TRL minutes on a CPU
    adapter: bool = True


WORKLOADS = {
    "sft-dolly": Workload("sft", "workloads/sft-dolly.jsonl", 2),
    "sft-banking": Workload("sft", "workloads/sft-banking.jsonl", 2),
    "dpo-orca": Workload("dpo", "workloads/pairs-orca.jsonl", 1),
    "dpo-qa": Workload("dpo", "workloads/pairs-qa.jsonl", 1),
    "reward-qa": Workload("reward", "workloads/pairs-qa.jsonl", 1),
    "gkd-dolly": Workload("gkd", "workloads/sft-dolly.jsonl", 2),
    "grpo-gsm8k": Workload("grpo", "gsm8k/train.jsonl", 1),
    "full-dolly": Workload("sft", "workloads/sft-dolly.jsonl", 2, adapter=False),
    "sft-agent": Workload("sft", "glaive_toolcall/glaive_toolcall_en_demo.json", 1),
}
_AGENT_TOOLS = 14  # whose schemas make a system prompt of about 2,000 tokens


def agent_logs(dialogues: Path) -> list[bytes]:
    """Dialogues with tool calls, as the logs of one agent: all have the same system prompt, with the same tools."""
    calling = [row for row in json.loads(dialogues.read_bytes()) if json.loads(row["tools"] or "[]")]
    tools = {tool["name"]: tool for row in calling for tool in json.loads(row["tools"])}
    system = {"role": "system", "content": f"You can call these tools:\n{json.dumps([*tools.values()][:_AGENT_TOOLS])}"}
    logs = []
    for row in calling:
        turns = zip(row["conversations"], cycle(("user", "assistant")))
        *earlier, last = ({"role": role, "content": turn["value"]} for turn, role in turns)
        logs.append(json.dumps({"prompt": [system, *earlier], "completion": [last]}).encode() + b"\n")
    return logs


def write_recipe(job: Job, rows: Path) -> Path:
    """With its rows and their tokens. Rows that ftcli drops, such as identical pairs, reach neither tool."""
    (folder := Path(job.folder)).mkdir()
    own: dict[str, Any] = {
        "gkd": {"teacher": job.teacher, "on_policy": 0, "beta": 0.5},
        "grpo": {"rewards": ["math", "length"], "group_size": GROUP, "sampling": {"max_new_tokens": SAMPLE_TOKENS}},
    }
    trainer = {"type": job.trainer, "batch_size": RECORDS, "max_steps": job.steps, "precision": job.precision}
    recipe = {
        "base_model": job.model,
        "adapter": {"r": RANK, "alpha": 2 * RANK} if job.adapter else None,
        "data": {"train": "rows.jsonl", "shuffle": False},
        "trainer": trainer | own.get(job.trainer, {}),
        "optimizer": {"learning_rate": LEARNING_RATE, "schedule": "constant", "warmup": 0},
        "engine": {"processes": 1},
        "output_dir": "run",
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    lines = agent_logs(rows) if rows.suffix == ".json" else rows.read_bytes().splitlines(True)
    (folder / "rows.jsonl").write_bytes(b"".join(lines[: 2 * RECORDS * job.steps]))
    ftcli.preprocess(folder / "recipe.yaml", dump=folder / "tokens.jsonl", observer=ftcli.Observer())
    return folder / "recipe.yaml"


def save_start(job: Job, data: Path) -> None:
    """ftcli's own first weights, from runs that do not move them."""
    weights: dict[str, torch.Tensor] = {}
    for name, part in (("sft-dolly", "lora_A"), ("reward-qa", "score")):
        one = replace(job, trainer=WORKLOADS[name].trainer, folder=f"{job.folder}/start-{name}")
        still = {"optimizer.learning_rate": 0, "trainer.max_steps": 1, "trainer.batch_size": 1}
        for path in Path(ftcli.train(write_recipe(one, data / WORKLOADS[name].rows), still)["model"]).glob("*tensors"):
            weights |= {key: value for key, value in load_file(path).items() if part in key}
    save_file(weights, job.start)
