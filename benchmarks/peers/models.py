"""Random models that need no download, and the work that a model must do."""

from pathlib import Path

import torch
from transformers import AutoConfig

from benchmarks.peers.job import Job, Result
from ftcli.commands.doctor import random_models
from ftcli.commands.doctor.speed import forward_operations


def save_random(size: str, texts: list[str], folder: Path, seed: int, device: torch.device) -> str:
    """A Llama, with a tokenizer that is trained on `texts`."""
    config = random_models.llama(size)
    random_models.byte_tokenizer(texts, config.vocab_size).save_pretrained(folder)
    random_models.save_random(config, folder, seed, device)
    return str(folder)


def operations(job: Job, result: Result) -> float:
    """The least that ftcli's tokens need, without attention or LoRA."""

    def forward(name: str) -> float:
        scored = 0 if job.trainer == "reward" else result.scored_tokens
        return forward_operations(AutoConfig.from_pretrained(name), result.computed_tokens, scored)

    passes = (2 if job.adapter else 3) + (job.trainer == "dpo")
    return passes * forward(job.model) + (forward(job.teacher) if job.trainer == "gkd" else 0)
