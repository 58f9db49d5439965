"""One run of TRL, on the tokens that ftcli made. See `TOOLS` in tools.py for its variants."""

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
from benchmarks.peers.trl_inputs import CHECKPOINTING, Tokenised, plain_settings, rows
from ftcli.rewards.functions import RewardSample, math


def reward(completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
    """As the recipe's: the math reward, less the length."""
    attempts = (
        RewardSample(c[0]["content"], len(i), a) for c, i, a in zip(completions, completion_ids, answer, strict=True)
    )
    return [(math({}, one) or 0) - (one.tokens - 1) / SAMPLE_TOKENS for one in attempts]


def build(job: Job) -> Any:
    frozen = torch.bfloat16 if job.precision == "bf16" else torch.float32
    stored, tokenizer = frozen if job.adapter else torch.float32, AutoTokenizer.from_pretrained(job.model)
    if job.trainer == "reward":  # with the stop token as padding, the reward would be read before it
        tokenizer.pad_token = "<|endoftext|>"
        head = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
        model: Any = AutoModelForSequenceClassification.from_pretrained(job.model, dtype=stored, **head)
    else:
        model = AutoModelForCausalLM.from_pretrained(job.model, dtype=stored)
    task = "SEQ_CLS" if job.trainer == "reward" else "CAUSAL_LM"
    lora = LoraConfig(task_type=task, r=RANK, lora_alpha=2 * RANK, target_modules="all-linear") if job.adapter else None
    common = plain_settings(job, LEARNING_RATE) | {
        "gradient_accumulation_steps": RECORDS * (GROUP if job.trainer == "grpo" else 1) // job.micro_batch,
        CHECKPOINTING: job.checkpointing,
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
        config = trl.SFTConfig(**common, completion_only_loss=True)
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
