"""One run of TRL, on the tokens that ftcli made. See `TOOLS` in tools.py for its variants."""

import json
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.experimental.gkd import GKDConfig, GKDTrainer

from benchmarks.peers.job import GROUP, LEARNING_RATE, RANK, RECORDS, SAMPLE_TOKENS, Clock, Job
from benchmarks.peers.timing import time_the_trainer
from ftcli.rewards.functions import Attempt, math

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


def reward(completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
    """As the recipe's: the math reward, less the length."""
    attempts = (
        Attempt(c[0]["content"], len(i), a) for c, i, a in zip(completions, completion_ids, answer, strict=True)
    )
    return [(math({}, one) or 0) - (one.tokens - 1) / SAMPLE_TOKENS for one in attempts]


class Tokenised(trl.DPOTrainer):  # type: ignore[misc]
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset  # its own would also score the line break after the stop token


def build(job: Job) -> Any:
    frozen = torch.bfloat16 if job.precision == "bf16" else torch.float32
    stored, tokenizer = frozen if job.adapter else torch.float32, AutoTokenizer.from_pretrained(job.model)
    if job.trainer == "reward":  # with the stop token as padding, the reward would be read before it
        tokenizer.pad_token = "<|endoftext|>"
        head = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
        model: Any = AutoModelForSequenceClassification.from_pretrained(job.model, dtype=stored, **head)
    else:
        model = AutoModelForCausalLM.from_pretrained(job.model, dtype=stored)
    if job.tool == "trl-liger":
        model.set_attn_implementation("flash_attention_2")
    task = "SEQ_CLS" if job.trainer == "reward" else "CAUSAL_LM"
    lora = LoraConfig(task_type=task, r=RANK, lora_alpha=2 * RANK, target_modules="all-linear") if job.adapter else None
    common = plain_settings(job, LEARNING_RATE) | {
        "gradient_accumulation_steps": RECORDS * (GROUP if job.trainer == "grpo" else 1) // job.micro_batch,
        CHECKPOINTING: job.checkpointing,
        "use_liger_kernel": job.tool == "trl-liger",
    }
    parts = {"train_dataset": Dataset.from_list(rows(job)), "processing_class": tokenizer, "peft_config": lora}
    if job.trainer == "grpo":
        sampling = {"num_generations": GROUP, "max_completion_length": SAMPLE_TOKENS, "shuffle_dataset": False}
        return trl.GRPOTrainer(model, reward, trl.GRPOConfig(**common, **sampling), **parts)
    common |= {"train_sampling_strategy": "sequential", "max_length": 2048}
    if job.trainer == "gkd":
        teacher = AutoModelForCausalLM.from_pretrained(job.teacher, dtype=frozen)
        return GKDTrainer(model, teacher, GKDConfig(**common, lmbda=0, temperature=1), **parts)
    if job.trainer == "sft":
        config = trl.SFTConfig(**common, completion_only_loss=True, padding_free=job.tool == "trl-liger")
        return trl.SFTTrainer(model, config, **parts)
    if job.trainer == "dpo":
        return Tokenised(model, args=trl.DPOConfig(**common), **parts)
    return trl.RewardTrainer(model, trl.RewardConfig(**common), **parts)


def main(clock: Clock) -> None:
    if clock.job.tool == "trl-scored":
        trl.trainer.utils._use_triton = lambda device: True  # there, it only chooses the positions that the head sees
    time_the_trainer(clock)
    trainer, start = build(clock.job), load_file(clock.job.start)
    for name, parameter in trainer.model.named_parameters():
        if parameter.requires_grad and ("lora_A" in name or "score" in name):
            parameter.data.copy_(start["score.weight" if "score" in name else name.replace(".default", "")])
    trainer.train()


if __name__ == "__main__":
    main(Clock())
