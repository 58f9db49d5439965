"""One run of TRL on the agent's task. Its head sees only scored positions, as it does on a GPU."""

import json
import runpy
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.chat_template_utils import qwen3_template

from benchmarks.peers.agent import SAMPLE_TOKENS, TASK, TURNS
from benchmarks.peers.job import GROUP, LEARNING_RATE, RECORDS, Clock, Job
from benchmarks.peers.timing import time_the_trainer
from benchmarks.peers.trl_inputs import plain_settings


def build(job: Job) -> Any:
    task = runpy.run_path(str(TASK / "depot.py"))
    lines = (TASK / "parcels.jsonl").read_bytes().splitlines()[: RECORDS * job.steps]
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in map(json.loads, lines)]
    tokenizer: Any = AutoTokenizer.from_pretrained(job.start)
    tokenizer.response_template = qwen3_template  # whose calls are written as chatml_tools writes them
    dtype = torch.bfloat16 if job.precision == "bf16" else torch.float32
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype), job.start, is_trainable=True
    )
    config = trl.GRPOConfig(
        gradient_accumulation_steps=RECORDS * GROUP // job.micro_batch,
        num_generations=GROUP,
        max_completion_length=SAMPLE_TOKENS,
        max_tool_calling_iterations=TURNS - 1,
        shuffle_dataset=False,
        **plain_settings(job, LEARNING_RATE),
    )
    parts = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    return trl.GRPOTrainer(model, task["success"], config, environment_factory=task["Depot"], **parts)


if __name__ == "__main__":
    trl.trainer.utils._use_triton = lambda device: True  # there, it only chooses the positions that the head sees
    time_the_trainer(clock := Clock())
    build(clock.job).train()
