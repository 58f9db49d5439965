"""What TRL, Axolotl and LLaMA-Factory share: the arguments of transformers' Trainer, with its defaults."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftcli.commands.init.convert.ledger import NULL, Conversion, Fate, names_in
from ftcli.recipe.schema import Tracker

_OPTIMIZERS = {"*adamw*8bit": "adamw_8bit", "adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_hf": "adamw"}
_OPTIMIZERS |= {"paged_adamw_32bit": "adamw", "adafactor": "adafactor", "sgd": "sgd", "muon": "muon"}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant*": "constant", "warmup_stable_decay": "wsd"}
_NOT_NEEDED = {
    "rows are never padded, and shared prefixes are computed once": "*packing* packing_strategy padding_free "
    "pad_to_* group_by_length max_packed_sequence_len *multipack* pad_token use_packed_sequences batching_strategy",
    "attention and the other kernels are chosen and checked at start-up": "attn_implementation flash_* *_attention "
    "flex_attn_* *liger* *_kernel *_kernels kernel_config use_unsloth* unsloth_* cut_cross_entropy tiled_mlp* "
    "experts_implementation use_scattermoe use_sonicmoe *_attn_impl torch_compile_* use_reentrant_gc",
    "memory is planned, and micro-batches never change the result": "*eval_batch_size eval_accumulation_steps "
    "auto_find_batch_size *gradient_checkpointing* low_cpu_mem_usage device_map accelerator_config "
    "torch_empty_cache_steps *_skip_move_to_device precompute_ref_*",
    "rows are tokenised on every core, and the cache follows their contents": "*num_proc *_workers dataset_processes "
    "overwrite_cache dataset_prepared_path tokenized_path remove_unused_columns dataloader_* skip_prepare_dataset",
    "every step is logged, and `ftcli report` draws the curves": "logging_* log_* plot_loss run_name disable_tqdm "
    "*num_completions_to_print *log_completions debug",
    "the same command resumes, and --overwrite starts again": "*resume_from_checkpoint* overwrite_output_dir",
    "ftcli starts its own processes": "ddp ddp_* local_rank",
    "the command says that": "do_train do_eval",
    "checkpoints always hold what a resume needs": "save_only_model save_safetensors",
    "the engine sets that itself": "fsdp*",
}


def convert_length(c: Conversion, batch: str, epochs: str, default_batch: int, default_epochs: float) -> None:
    """`batch` and `epochs` are the tool's names for the rows on each device and the passes over the data."""
    rows = int(c.get(batch, default_batch))
    accumulation = int(c.get("gradient_accumulation_steps", 1))
    c.set("trainer.batch_size", rows * accumulation * c.devices, batch, "gradient_accumulation_steps")
    devices = f"{c.devices} device{'s' * (c.devices > 1)}"
    c.notes.append(f"trainer.batch_size is {rows} x {accumulation} accumulated x {devices}; --devices sets the last")
    if c.get("packing") or c.get("sample_packing") or c.get("neat_packing"):
        c.notes.append("There, packing made each of those several rows. For as many tokens a step, raise it")
    if int(c.get("max_steps", -1)) > 0:
        c.set("trainer.max_steps", c.get("max_steps"), "max_steps", epochs)
    else:
        c.set("trainer.epochs", c.get(epochs, default_epochs), epochs, "max_steps")
    c.copy("trainer.seed", "seed", 42)


def convert_optimizer(c: Conversion, name: str, schedule: str, default_schedule: str, default_rate: Any) -> None:
    """`name` and `schedule` are the tool's keys for those."""
    c.translate("optimizer.type", name, _OPTIMIZERS)
    c.copy("optimizer.learning_rate", "learning_rate", default_rate)
    c.translate("optimizer.schedule", schedule, _SCHEDULES, default_schedule)
    if c.get(schedule, default_schedule) == "constant":
        c.set("optimizer.warmup", 0)
        c.settle(Fate.NOT_NEEDED, "the constant schedule has no warmup there", "warmup_steps", "warmup_ratio")
    else:
        c.set("optimizer.warmup", c.get("warmup_steps") or c.get("warmup_ratio") or 0, "warmup_steps", "warmup_ratio")
    c.set("optimizer.weight_decay", c.get("weight_decay") or None, "weight_decay")
    if (norm := c.get("max_grad_norm")) is not None:
        c.set("optimizer.max_grad_norm", norm if float(norm) > 0 else NULL, "max_grad_norm")
    if c.get("adam_beta1") or c.get("adam_beta2"):
        c.set("optimizer.betas", [c.get("adam_beta1", 0.9), c.get("adam_beta2", 0.999)], "adam_beta1", "adam_beta2")
    c.copy("optimizer.epsilon", "adam_epsilon")


def convert_precision(c: Conversion) -> None:
    """Unless the config chooses, ftcli does."""
    bf16, fp16 = c.get("bf16"), c.get("fp16")
    chosen = "bf16" if bf16 is True else "fp16" if fp16 is True and not bf16 else "fp32" if bf16 is False else None
    c.set("trainer.precision", chosen, "bf16", "fp16")
    if chosen == "fp32" and c.get("tf32") is True:
        c.copy("trainer.tf32", "tf32")
    c.settle(Fate.NOT_NEEDED, "it matters in fp32 alone", "tf32")
    c.set("engine.compile", c.get("torch_compile") is True or None, "torch_compile")


def convert_intervals(c: Conversion) -> None:
    """Of evaluations and checkpoints, and keeping the best."""
    has_rows = "data.eval" in c.recipe
    for ours, kind, strategies in (
        ("trainer.eval_every", "eval", ("eval_strategy", "evaluation_strategy")),
        ("trainer.save_every", "save", ("save_strategy",)),
    ):
        keys = (f"{kind}_steps", f"{kind}s_per_epoch", *strategies)
        strategy = next(filter(None, map(c.get, strategies)), None)
        if kind == "eval" and not has_rows:
            c.settle(Fate.NOT_NEEDED, "there are no rows to evaluate on", *keys)
        elif strategy == "no" or c.get(strategies[0]) is False:  # which is how YAML reads no
            c.set(ours, NULL if kind == "save" else None, *keys)
        else:
            c.set(ours, _interval(c, c.get(keys[0]), c.get(keys[1], int(strategy == "epoch"))), *keys)
    c.copy("trainer.keep_checkpoints", "save_total_limit")
    wants_best = c.get("load_best_model_at_end") or c.get("early_stopping_patience") or c.get("early_stopping_steps")
    if wants_best and "trainer.eval_every" in c.recipe:
        metric = str(c.get("metric_for_best_model", "loss")).removeprefix("eval_")
        c.set("trainer.keep_best", metric, "load_best_model_at_end", "metric_for_best_model", "greater_is_better")
        c.copy("trainer.early_stopping", "early_stopping_patience")
        c.copy("trainer.early_stopping", "early_stopping_steps")


def _interval(c: Conversion, steps: Any, per_epoch: Any) -> int | str | None:
    """A number of steps below 1 is a share of the run."""
    if not steps:
        return f"{1 / per_epoch:.4g} epochs" if per_epoch else None
    if steps >= 1:
        return int(steps)
    if "trainer.max_steps" in c.recipe:
        return max(1, round(steps * c.recipe["trainer.max_steps"]))
    return f"{steps * c.recipe['trainer.epochs']:.4g} epochs"


def convert_engine(c: Conversion) -> None:
    """DeepSpeed's own config is read for its stage and offloading."""
    if c.get("fsdp") or c.get("fsdp_config") or c.get("fsdp_version"):
        c.set("engine.type", "fsdp", "fsdp", "fsdp_version")
        for key in filter(c.get, ("fsdp_config.offload_params", "fsdp_config.fsdp_offload_params")):
            c.set("engine.offload", "all", key)
    elif c.get("deepspeed"):
        convert_deepspeed(c, "deepspeed")


def convert_deepspeed(c: Conversion, key: str) -> None:
    """From the file at `key`; or if that is not here, from its name, such as zero2.json."""
    value = c.get(key)
    named = re.search(r"z(?:ero)?_?([0-3])", str(value))
    zero: dict[str, Any] = c.get(f"{key}.zero_optimization", {"stage": int(named[1]) if named else 3})
    with suppress(OSError, ValueError, AttributeError):
        zero = json.loads(Path(c.place(value)).read_bytes()).get("zero_optimization", {})
    c.set("engine.type", "deepspeed" if zero.get("stage") else "ddp", key)
    c.set("engine.zero_stage", zero.get("stage") or None)
    offloaded = [name for name in ("param", "optimizer") if zero.get(f"offload_{name}", {}).get("device") == "cpu"]
    c.set("engine.offload", "all" if "param" in offloaded else "optimizer" if offloaded else None)


def convert_the_rest(c: Conversion) -> None:
    """Where the run and its logs go, and the keys that ftcli has no need of."""
    named = [name for name in names_in(c.get("report_to", "none")) if name != "none"]
    if set(named) <= set(Tracker):
        c.set("trackers", [*c.recipe.get("trackers", []), *named] or None, "report_to")
    if c.get("output_dir"):
        c.settle(Fate.NOT_NEEDED, "that folder may hold the other tool's run, so this one goes in runs/", "output_dir")
    c.not_needed(_NOT_NEEDED)


def convert_targets(c: Conversion, key: str, default: list[str] | None = None) -> None:
    """The layers that LoRA adapts."""
    value = c.get(key, default)
    if value is None or value in ("all", "all-linear", ["all-linear"]):
        c.set("adapter.target_modules", None, key)
    elif all(re.fullmatch(r"[\w.]+", name) for name in names_in(value)):
        c.set("adapter.target_modules", names_in(value), key)
    else:
        c.settle(Fate.UNSUPPORTED, "adapter.target_modules takes no pattern, so it is all-linear", key)
