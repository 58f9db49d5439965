"""Trains a loaded model with one of TRL's trainers, which Unsloth uses too, and passes the steps to the meter."""

from typing import Any

import trl
from datasets import Dataset
from torch import nn
from transformers import TrainerCallback

from benchmarks.gpu.cases import SHAPES, Task
from benchmarks.gpu.meter import STEPS, Meter, Step
from benchmarks.gpu.reward import even_share
from benchmarks.peers.job import GROUP, LEARNING_RATE, Job
from benchmarks.peers.trl_inputs import CHECKPOINTING, Tokenised, plain_settings, rows

_IGNORED = -100  # transformers' label for a token that is not scored
_GRPO_PROMPT_TOKENS = 128  # about the longest


class Metered(TrainerCallback):
    def __init__(self, meter: Meter) -> None:
        self.meter = meter

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            sample_length = logs.get("completions/mean_length", 0)
            self.meter.step(Step(float(logs["loss"]), float(logs["grad_norm"]), sample_length))


def linear_layers(model: Any) -> list[str]:
    """Returns the last names of the layers that get LoRA. peft's "all-linear" would also take a mixture's routers."""
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    return sorted(names - {"lm_head"})


def expert_weights(task: Task) -> list[str] | None:
    """Returns the stacked weights that get LoRA."""
    return ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"] if task.case.model == "experts" else None


def rows_in_a_pass(task: Task, dataset: list[dict[str, Any]]) -> int:
    """Returns the largest micro-batch that divides a step, and whose mean size is within the shape's limit."""
    workload = task.workload
    count = workload.batch_size
    if workload.trainer == "grpo":
        count *= GROUP
        row_tokens: float = _GRPO_PROMPT_TOKENS + workload.sample_tokens
    elif workload.trainer == "dpo":  # both sides are padded, so the longest side decides
        sides = [len(row["prompt_ids"]) + len(row[side]) for row in dataset for side in ("chosen_ids", "rejected_ids")]
        row_tokens = 2 * max(sides)
    else:
        row_tokens = sum(len(row["input_ids"]) for row in dataset) / len(dataset)
    most = SHAPES[task.case.model].peer_pass_tokens / row_tokens
    return max((size for size in range(1, count + 1) if count % size == 0 and size <= most), default=1)


def train(meter: Meter, model: Any, tokenizer: Any, settings: dict[str, Any], sft_settings: dict[str, Any]) -> None:
    """Trains until the meter exits. The tool adds `settings` to every trainer's config, and more to SFTConfig."""
    task = meter.task
    workload = task.workload
    job = Job(workload.trainer, str(task.workload_folder(task.case.workload)), steps=STEPS, precision=task.precision)
    dataset = rows(job)
    micro_batch = rows_in_a_pass(task, dataset)
    step_rows = workload.batch_size * (GROUP if workload.trainer == "grpo" else 1)
    common = plain_settings(job, LEARNING_RATE) | settings
    common |= {
        "output_dir": "run",
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": step_rows // micro_batch,
        CHECKPOINTING: task.checkpointing,
        # Unsloth has other defaults for these.
        "optim": "adamw_torch_fused",
        "warmup_steps": 0,
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
    }
    if workload.trainer == "sft":
        dataset = [_with_labels(row) for row in dataset]
    parts = {"train_dataset": Dataset.from_list(dataset), "processing_class": tokenizer, "callbacks": [Metered(meter)]}

    meter.start()  # dpo's trainer makes the reference pass as it is built
    if workload.trainer == "grpo":
        sampling = {"num_generations": GROUP, "max_completion_length": workload.sample_tokens, "shuffle_dataset": False}
        config = trl.GRPOConfig(**common, **sampling)
        trainer = trl.GRPOTrainer(model=model, reward_funcs=even_share, args=config, **parts)
    elif workload.trainer == "dpo":
        config = trl.DPOConfig(
            **common, train_sampling_strategy="sequential", max_length=4096, precompute_ref_log_probs=True
        )
        trainer = Tokenised(model=model, args=config, **parts)
    else:
        # The rows are tokens already, but Unsloth would turn padding-free batches off if it did not prepare them.
        # ftcli adds no balancing loss for experts under LoRA.
        plain = {"train_sampling_strategy": "sequential", "max_length": None, "router_aux_loss_coef": 0.0}
        config = trl.SFTConfig(**common, **plain, **sft_settings)
        trainer = trl.SFTTrainer(model=model, args=config, **parts)

    facts = {
        "Liger": trainer.args.use_liger_kernel,
        "padding-free": getattr(trainer.args, "padding_free", False),
        "activation checkpointing": task.checkpointing,
        f"{micro_batch} of {step_rows} rows a pass": True,
    }
    meter.figures["how"] = ", ".join(words for words, holds in facts.items() if holds)
    trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    meter.figures["trained_parameters"] = sum(parameter.numel() for parameter in trained)
    trainer.train()


def _with_labels(row: dict[str, Any]) -> dict[str, Any]:
    marked = zip(row["input_ids"], row["completion_mask"], strict=True)
    return {"input_ids": row["input_ids"], "labels": [token if is_scored else _IGNORED for token, is_scored in marked]}
