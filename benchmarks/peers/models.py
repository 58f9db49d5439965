"""The work that a model must do."""

from transformers import AutoConfig

from benchmarks.peers.job import Job, Result
from ftcli.commands.doctor.random_models import skeleton
from ftcli.training.speed import ForwardCost


def operations(job: Job, result: Result) -> float:
    """The least that ftcli's tokens need, without attention or LoRA."""

    def forward(name: str) -> float:
        scored = 0 if job.trainer == "reward" else result.scored_tokens
        return ForwardCost.of(skeleton(AutoConfig.from_pretrained(name))).operations(result.computed_tokens, scored)

    passes = (2 if job.adapter else 3) + (job.trainer == "dpo")
    return passes * forward(job.model) + (forward(job.teacher) if job.trainer == "gkd" else 0)
