"""Converts what TRL, Axolotl and LLaMA-Factory share: the arguments of transformers' Trainer, with its defaults."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftcli.commands.init.convert.ledger import NULL, Conversion, Fate, names_in
from ftcli.recipe.schema import Tracker

_OPTIMIZERS = {
    "*adamw*8bit": "adamw_8bit",
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw",
    "adamw_hf": "adamw",
    "paged_adamw_32bit": "adamw",
    "adafactor": "adafactor",
    "sgd": "sgd",
    "muon": "muon",
}
NO_HEAD_CONVERSION = "conversion for this method, but `ftcli init DATA --trainer {}` writes a recipe for it"
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant*": "constant", "warmup_stable_decay": "wsd"}
# A pattern here must match no key that changes the rows, the tokens or the loss: such a key would go unnoticed.
_NOT_NEEDED = {
    "rows are never padded, and shared prefixes are computed once": "padding_free dpo_padding_free pad_to_* "
    "pad_token eval_packing eval_sample_packing batch_flattening",
    "attention and the other kernels are chosen and checked at start-up": "attn_implementation flash_attention "
    "flash_attn flash_attn_* flash_optimum xformers_attention sdp_attention flex_attention sage_attention "
    "eager_attention large_head_attention sdpa_varlen flex_attn_* liger_* *_liger_* lora_*_kernel fused_attn_kernel "
    "use_kernels use_*_kernels kernel_config use_unsloth* unsloth_* cut_cross_entropy chunked_cross_entropy* "
    "tiled_mlp* experts_implementation use_scattermoe use_sonicmoe *_attn_impl torch_compile_* use_reentrant_gc "
    "deepcompile *_fusion moe_grouped_gemm llama4_linearized_experts dsv4_fp4_grouped_mode use_cache use_kv_cache",
    "ftcli plans memory, and micro-batches never change the result": "*eval_batch_size eval_accumulation_steps "
    "auto_find_batch_size *gradient_checkpointing* selective_checkpointing activation_offloading layer_offloading "
    "low_cpu_mem_usage device_map max_memory gpu_memory_limit lora_on_cpu offload_folder torch_empty_cache_steps "
    "gc_steps gc_collect_steps *_skip_move_to_device precompute_ref_* recompute_* qlora_sharded_model_loading",
    "rows are tokenised on every core, and again when they change": "*num_proc *_workers dataset_processes "
    "overwrite_cache cache_dir dataset_prepared_path dataset_keep_in_memory remove_unused_columns "
    "preprocessing_batch_size dataloader_pin_memory dataloader_prefetch_factor data_shared_file_system",
    "every step is logged, and `ftcli report` draws the curves": "logging_* log_* plot_loss run_name disable_tqdm "
    "*num_completions_to_print *log_completions debug include_*tokens* include_tkps print_param_status *profiler* "
    "skip_memory_metrics project trackio_*",
    "the same command resumes, and --overwrite starts again": "auto_resume_from_checkpoints overwrite_output_dir",
    "ftcli starts its own processes": "ddp ddp_* local_rank world_size use_ray ray_* resources_per_worker "
    "master_addr master_port main_process_* machine_rank dist_timeout",
    "the command says that": "do_train do_eval",
    "`hf auth login` sets that": "hf_use_auth_token hub_token hf_hub_token",
    "checkpoints always hold what a resume needs": "save_only_model save_safetensors save_on_each_node",
    "the engine sets that itself": "fsdp* ds3_gather_for_generation ignore_bias_buffers",
}
# These leave the rows, the tokens and the loss alone, but have no counterpart. They are warned about.
_DIFFERENCES = {
    "the optimizer and its schedule run without this": "optim_args optim_target_modules adam_* lr_* cosine_* eta_min "
    "embedding_lr* loraplus_lr_embedding jagged_restart_* dion_* qgalore_* *galore* *apollo* *badam* use_adam_mini "
    "neftune_noise_alpha loss_watchdog_*",
    "the adapter starts as plain LoRA does": "pissa_* peft_init_lora_weights peft.loftq_config",
    "ftcli chooses the types of the weights itself": "fp8* mixed_precision quantize_moe_experts nvfp4_* "
    "bnb_config_kwargs bnb_4bit_quant_storage embeddings_skip_upcast fp32_norm* cast_lm_head_to_fp32 "
    "peft_autocast_adapter_dtype",
    "the engine section says how the work is spread over devices": "dp_*size *parallel_size expert_parallel_* "
    "sequence_parallel* cp_size cp_mode mp_*_size heads_k_stride ring_attn_func use_kt kt_* use_mca "
    "use_distributed_optimizer overlap_* moe_token_dispatcher_type",
    "the rows are shuffled with trainer.seed, and a short last batch is trained": "group_by_length data_seed "
    "length_column_name dataloader_drop_last full_determinism",
    "the run starts from base_model, and not from the other tool's checkpoint": "resume_from_checkpoint",
    "training uploads nothing; `ftcli push` does that": "push_to_hub hub_* push_dataset_to_hub",
    "ftcli has no such tracker": "*swanlab* use_comet comet_* use_otel_metrics otel_* use_trackio",
    "the trainer and evaluation sections say what is measured and saved, and when": "eval_table_size "
    "eval_max_new_tokens eval_causal_lm_metrics do_causal_lm_eval do_bench_eval bench_* eval_on_* eval_delay "
    "eval_num_beams eval_sequence_len predict_with_generate do_predict compute_accuracy *_full_eval save_first_step "
    "load_best_model_at_end metric_for_best_model greater_is_better early_stopping_* generate_samples "
    "num_generation_samples num_generations_eval dynamic_checkpoint save_epochs",
}
# The devices of such a group work on the same rows.
_SHARING_ROWS = (
    "context_parallel_size sequence_parallel_degree cp_size dist_config.cp_size tensor_parallel_size "
    "tensor_model_parallel_size pipeline_model_parallel_size sequence_parallel_size deepspeed_autotp_size"
)


def convert_base_model(c: Conversion, name: str, revision: str | None = None) -> None:
    """Converts which model is trained. `name` and `revision` are the tool's keys for those."""
    c.copy_path("base_model.name", name)
    if revision:
        c.copy("base_model.revision", revision)
    c.copy_if_on("base_model.trust_remote_code", "trust_remote_code")


def convert_load_in_bits(c: Conversion) -> None:
    """Converts transformers' two switches for quantising the base model."""
    c.set_if_on("base_model.quantization", "int8", "load_in_8bit")
    c.set_if_on("base_model.quantization", "nf4", "load_in_4bit")  # wins if both are on


def convert_length(c: Conversion, batch: str, epochs: str, default_batch: int, default_epochs: float) -> None:
    """Converts the batch size, the length of the run and the seed.

    `batch` and `epochs` are the tool's keys for the rows on each device and the passes over the data.
    """
    rows = int(c.get(batch, default_batch))
    accumulation = int(c.get("gradient_accumulation_steps", 1))
    sharing = math.prod(int(c.get(key, 1)) for key in _SHARING_ROWS.split())
    batches = max(1, c.devices // sharing)
    c.set("trainer.batch_size", rows * accumulation * batches, batch, "gradient_accumulation_steps")
    unit = "group" if sharing > 1 else "device"
    if batches > 1:
        unit += "s"
    c.arithmetic.append(
        f"A step is {rows} x {accumulation} accumulated x {batches} {unit}; --devices changes the last number"
    )
    if int(c.get("max_steps", -1)) > 0:
        c.set("trainer.max_steps", c.get("max_steps"), "max_steps", epochs)
    else:
        c.set("trainer.epochs", c.get(epochs, default_epochs), epochs, "max_steps")
    c.copy("trainer.seed", "seed", 42)


def convert_optimizer(c: Conversion, name: str, schedule: str, default_schedule: str, default_rate: Any) -> None:
    """Converts the optimizer, its schedule and clipping. `name` and `schedule` are the tool's keys for those."""
    c.translate("optimizer.type", name, _OPTIMIZERS)
    c.copy("optimizer.learning_rate", "learning_rate", default_rate)
    c.translate("optimizer.schedule", schedule, _SCHEDULES, default_schedule)
    if c.get(schedule, default_schedule) == "constant":
        c.set("optimizer.warmup", 0)
        c.not_needed("the other tool's constant schedule has no warmup", "warmup_steps", "warmup_ratio")
    else:
        c.set("optimizer.warmup", c.get("warmup_steps") or c.get("warmup_ratio") or 0, "warmup_steps", "warmup_ratio")
    c.copy_if_on("optimizer.weight_decay", "weight_decay")
    norm = c.get("max_grad_norm")
    if norm is not None:
        c.set("optimizer.max_grad_norm", norm if float(norm) > 0 else NULL, "max_grad_norm")
    if c.get("adam_beta1") is not None or c.get("adam_beta2") is not None:
        c.set("optimizer.betas", [c.get("adam_beta1", 0.9), c.get("adam_beta2", 0.999)], "adam_beta1", "adam_beta2")
    c.copy("optimizer.epsilon", "adam_epsilon")


def convert_precision(c: Conversion) -> None:
    """Converts the precision and torch_compile. If the config chooses no precision, ftcli does."""
    precision = None
    if c.get("bf16") is True:
        precision = "bf16"
    elif c.get("fp16") is True and not c.get("bf16"):
        precision = "fp16"
    elif c.get("bf16") is False:
        precision = "fp32"
    c.set("trainer.precision", precision, "bf16", "fp16")
    if precision == "fp32" and c.get("tf32") is True:
        c.copy("trainer.tf32", "tf32")
    c.not_needed("it matters in fp32 alone", "tf32")
    c.set("engine.compile", c.get("torch_compile") is True or None, "torch_compile")


def convert_intervals(c: Conversion) -> None:
    """Converts how often the run evaluates and saves, which checkpoints it keeps, and early stopping."""
    for recipe_key, kind, strategies in (
        ("trainer.eval_every", "eval", ("eval_strategy", "evaluation_strategy")),
        ("trainer.save_every", "save", ("save_strategy",)),
    ):
        keys = (f"{kind}_steps", f"{kind}s_per_epoch", *strategies)
        strategy = next(filter(None, map(c.get, strategies)), None)
        if kind == "eval" and "data.eval" not in c.recipe:
            c.not_needed("there are no rows to evaluate on", *keys)
        elif strategy == "no" or c.get(strategies[0]) is False:  # which is how YAML reads no
            c.set(recipe_key, NULL if kind == "save" else None, *keys)
        else:
            per_epoch = c.get(f"{kind}s_per_epoch", int(strategy == "epoch"))
            steps = None if strategy == "epoch" else c.get(f"{kind}_steps")
            c.set(recipe_key, _interval(c, steps, per_epoch), *keys)
    c.copy("trainer.keep_checkpoints", "save_total_limit")
    wants_best = c.get("load_best_model_at_end") or c.get("early_stopping_patience") or c.get("early_stopping_steps")
    if wants_best and "trainer.eval_every" in c.recipe:
        metric = str(c.get("metric_for_best_model", "loss")).removeprefix("eval_")
        c.set("trainer.keep_best", metric, "load_best_model_at_end", "metric_for_best_model", "greater_is_better")
        c.copy("trainer.early_stopping", "early_stopping_patience")
        c.copy("trainer.early_stopping", "early_stopping_steps")


def _interval(c: Conversion, steps: Any, per_epoch: Any) -> int | str | None:
    """Returns an interval as the recipe writes it. A number of `steps` below 1 is a share of the run."""
    if not (steps or per_epoch):
        return None
    if not steps:
        return f"{1 / per_epoch:.4g} epochs"
    if steps >= 1:
        return int(steps)
    if "trainer.max_steps" in c.recipe:
        return max(1, round(steps * c.recipe["trainer.max_steps"]))
    return f"{steps * c.recipe['trainer.epochs']:.4g} epochs"


def convert_engine(c: Conversion) -> None:
    """Converts the choice of FSDP or DeepSpeed, with its offloading. FSDP wins if the config has both."""
    if c.get("fsdp") or c.get("fsdp_config") or c.get("fsdp_version"):
        c.set("engine.type", "fsdp", "fsdp", "fsdp_version")
        for key in filter(c.get, ("fsdp_config.offload_params", "fsdp_config.fsdp_offload_params")):
            c.set("engine.offload", "all", key)
        c.differs("fsdp is used in its place", "deepspeed")
    elif c.get("deepspeed"):
        convert_deepspeed(c, "deepspeed")


def convert_deepspeed(c: Conversion, key: str) -> None:
    """Converts the ZeRO stage and the offloading of the DeepSpeed config that `key` holds or names.

    If it names a file that is not here, the stage comes from the name, such as zero2.json.
    """
    value = c.get(key)
    named = re.search(r"z(?:ero)?_?([0-3])", str(value))
    stage = int(named[1]) if named else 3
    by_name: dict[str, Any] = {"stage": stage}
    if named and str(value) == f"zero{stage}_offload":  # a preset of ms-swift's
        by_name["offload_param" if stage == 3 else "offload_optimizer"] = {"device": "cpu"}
    zero = c.get(f"{key}.zero_optimization", by_name)
    with suppress(OSError, ValueError, AttributeError):
        zero = json.loads(Path(c.place(value)).read_bytes()).get("zero_optimization", {})
    if zero.get("stage"):
        c.set("engine.type", "deepspeed", key)
        c.set("engine.zero_stage", zero["stage"])
    else:
        c.set("engine.type", "ddp", key)
    offloaded = [name for name in ("param", "optimizer") if zero.get(f"offload_{name}", {}).get("device") == "cpu"]
    if "param" in offloaded:
        c.set("engine.offload", "all")
    elif offloaded:
        c.set("engine.offload", "optimizer")


def convert_the_rest(c: Conversion) -> None:
    """Converts the trackers, and settles the Trainer's keys that ftcli does not need or lacks. Call it last."""
    named = [name for name in names_in(c.get("report_to", "none")) if name != "none"]
    if set(named) <= set(Tracker):
        c.set("trackers", [*c.recipe.get("trackers", []), *named] or None, "report_to")
    c.differs("ftcli has no such tracker", "report_to")
    c.not_needed("that folder may hold the other tool's run, so this one goes in runs/", "output_dir")
    c.only_as({"average_tokens_across_devices": True})
    c.settle_by_tables(_NOT_NEEDED, _DIFFERENCES)


def convert_train_vision(c: Conversion, tower: str, projector: str) -> None:
    """Converts which parts of the vision encoder train. The tool's keys `tower` and `projector` freeze them."""
    trained = None
    if not c.get(tower, True):
        trained = "tower"
    elif not c.get(projector, True):
        trained = "projector"
    c.set("trainer.train_vision", trained, tower, projector)
    if trained == "tower" and c.get(projector, True):
        c.warn(projector, "the projector trains together with the vision tower")


def convert_targets(c: Conversion, key: str, default: list[str] | None = None) -> None:
    """Converts the list of layers that LoRA adapts, which the config has at `key`."""
    value = c.get(key, default)
    if value is None or value in ("all", "all-linear", ["all-linear"]):
        c.set("adapter.target_modules", None, key)
    elif all(re.fullmatch(r"[\w.]+", name) for name in names_in(value)):
        c.set("adapter.target_modules", names_in(value), key)
    else:
        c.settle(Fate.UNSUPPORTED, "adapter.target_modules takes no pattern, so it is all-linear", key)
