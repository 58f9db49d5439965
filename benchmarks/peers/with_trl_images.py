"""One run of TRL on the receipts. Its head sees only scored positions, as it does on a GPU."""

import json
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset, Image
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.peers.images import EDGE
from benchmarks.peers.job import LEARNING_RATE, RANK, RECORDS, Clock, Job
from benchmarks.peers.timing import time_the_trainer
from benchmarks.peers.trl_inputs import plain_settings


def rows(job: Job) -> Any:
    listed = [
        {
            "image": str(Path(job.folder, row["image"])),
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in map(json.loads, Path(job.folder, "rows.jsonl").read_bytes().splitlines())
    ]
    return Dataset.from_list(listed).cast_column("image", Image())


def build(job: Job) -> Any:
    dtype = torch.bfloat16 if job.precision == "bf16" else torch.float32
    model = AutoModelForImageTextToText.from_pretrained(job.model, dtype=dtype)
    processor = AutoProcessor.from_pretrained(job.model, size={"longest_edge": EDGE})
    # Or it would also score the line break after the stop token.
    closing = "{% if add_generation_prompt or not loop.last %}{{ '\\n' }}{% endif %}"
    processor.chat_template = processor.chat_template.replace("<end_of_utterance>\n", f"<end_of_utterance>{closing}")
    lora = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules=r".*text_model.*_proj")
    config = trl.SFTConfig(
        gradient_accumulation_steps=RECORDS // job.micro_batch,
        train_sampling_strategy="sequential",
        max_length=None,
        completion_only_loss=True,
        **plain_settings(job, LEARNING_RATE),
    )
    return trl.SFTTrainer(model, config, train_dataset=rows(job), processing_class=processor, peft_config=lora)


if __name__ == "__main__":
    trl.trainer.utils._use_triton = lambda device: True  # there, it only chooses the positions that the head sees
    time_the_trainer(clock := Clock())
    build(clock.job).train()
