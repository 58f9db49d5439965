"""Converts a config of Axolotl's, with the defaults of Axolotl 0.19."""

from ftcli.commands.init.convert import axolotl_data
from ftcli.commands.init.convert import trainer_arguments as shared
from ftcli.commands.init.convert.ledger import Conversion, Fate, Packing
from ftcli.commands.init.convert.sources import convert_streaming
from ftcli.commands.init.convert.trl import convert_dpo_loss, convert_grpo, convert_rewards

_OTHER_METHODS = {
    "qat": "quantisation-aware training",
    "diffusion": "diffusion training",
    "process_reward_model": "process reward model",
    "use_eaft": "EAFT loss",
    "llmcompressor": "sparse fine-tuning",
    "lisa_n_layers": "LISA",
    "relora": "ReLoRA",
    "use_onebitllms": "1-bit training",
    "reinit_weights": "training from scratch",
    "kd_trainer": "distillation from stored log-probabilities",
    "gptq": "training on GPTQ weights",
    "awq": "training on AWQ weights",
}
_TRAINERS = {"dpo": "dpo", "ipo": "dpo", "orpo": "dpo", "simpo": "dpo", "kto": "kto", "grpo": "grpo"}
_HARMLESS_PLUGINS = ("liger", "cut_cross", "kernels", "swanlab", "expert_parallel")
_NOT_NEEDED = {
    "ftcli finds the classes from the model's files": "model_type tokenizer_type processor_type cls_model_config "
    "tokenizer_use_fast tokenizer_legacy num_labels lora_fan_in_fan_out base_model_config base_model_ignore_patterns "
    "is_*_derived_model tokenizer_save_jinja_files",
    "nothing is padded": "special_tokens.pad_token resize_token_embeddings_to_32x",
    "the stop token is found from the chat template": "eot_tokens",
    "packing is off, or the batch size allows for it": "sample_packing* multipack_real_batches "
    "*_multipack_buffer_size pretrain_multipack_attn",
    "`ftcli export` merges an adapter": "merge_lora merge_method",
    "every key is checked": "strict",
    "the WANDB_ variables set that": "wandb_*",
    "the MLFLOW_ variables set that": "mlflow_*",
    "the same types as bf16 and fp16 say": "bfloat16 float16 float32 torch_dtype",
}


def convert(c: Conversion) -> None:
    """Fills in the recipe, or raises if the config is for a method that ftcli does not have."""
    c.refuse_any(_OTHER_METHODS)
    if c.get("processor_type") and c.get("skip_prepare_dataset"):
        c.refuse("processor_type", "training on images or audio")
    method = c.get("rl") and c.choice("rl", _TRAINERS, "trainer")
    trainer = _TRAINERS.get(method, "sft")
    if c.get("reward_model"):
        trainer = "reward"
    c.set("trainer.type", trainer, "rl", "reward_model")
    _model(c, trainer)
    axolotl_data.convert(c, trainer)
    shared.convert_length(c, "micro_batch_size", "num_epochs", 1, 1)
    if c.get("batch_size") and not c.get("gradient_accumulation_steps"):
        c.set("trainer.batch_size", c.get("batch_size") * c.devices, "batch_size")
    _method(c, method)
    _packing(c, trainer)
    shared.convert_optimizer(c, "optimizer", "lr_scheduler", "cosine", None)
    if c.get("warmup_steps") is None and c.get("warmup_ratio") is None and c.get("lr_scheduler") != "constant":
        c.set("optimizer.warmup", 0.03)
    shared.convert_precision(c)
    shared.convert_intervals(c)
    shared.convert_engine(c)
    convert_streaming(c, "streaming", "pretraining_dataset")
    _trackers(c)
    if all(any(word in name for word in _HARMLESS_PLUGINS) for name in c.get("plugins", [])):
        c.not_needed("these only add kernels, sharding or logs", "plugins")
    c.differs("the tokenizer's chat template is used", "tokenizer_use_mistral_common")
    c.settle_by_tables(_NOT_NEEDED, {})
    shared.convert_the_rest(c)


def _model(c: Conversion, trainer: str) -> None:
    """Converts the base model, its quantisation and the adapter."""
    shared.convert_base_model(c, "base_model", "revision_of_model")
    if c.get("tokenizer_config") == c.get("base_model"):
        c.not_needed("the tokenizer is the model's", "tokenizer_config")
    if c.get("model_quantization_config") in ("Mxfp4Config", "FineGrainedFP8Config"):
        c.not_needed("such checkpoints are dequantised", "model_quantization_config*")
    adapter = c.choice("adapter", (None, "", "lora", "qlora"), "adapter")
    shared.convert_load_in_bits(c)
    if not adapter:
        c.not_needed("there is no adapter", "lora_* peft_*")
        return
    c.set("adapter.type", "lora", "adapter")
    if trainer == "sft":
        c.copy_if_on("adapter.dropout", "lora_dropout")
    c.not_needed(f"{trainer} trains without dropout", "lora_dropout")
    c.copy("adapter.lora_plus", "loraplus_lr_ratio")
    if c.get("lora_model_dir"):
        c.copy_path("adapter.path", "lora_model_dir")
        c.not_needed("the saved adapter's settings are used", "lora_* peft_use_*")
        return
    c.copy("adapter.r", "lora_r")
    c.copy("adapter.alpha", "lora_alpha")
    if c.get("lora_target_linear"):
        c.set("adapter.target_modules", "all-linear", "lora_target_linear")
        if isinstance(c.get("lora_target_modules"), str):
            shared.convert_targets(c, "lora_target_modules")
        elif not {"embed_tokens", "lm_head"}.intersection(c.get("lora_target_modules", [])):
            c.settle(Fate.CONVERTED, "adapter.target_modules", "lora_target_modules")
    else:
        shared.convert_targets(c, "lora_target_modules")
    c.set_if_on("adapter.experts", True, "lora_target_parameters")
    c.copy("adapter.modules_to_save", "lora_modules_to_save")
    c.copy_if_on("adapter.dora", "peft_use_dora")
    c.copy_if_on("adapter.rslora", "peft_use_rslora")


def _trackers(c: Conversion) -> None:
    """Converts the trackers' switches. Naming a project switches W&B on, unless use_wandb says otherwise."""
    is_on = {
        "wandb": c.get("use_wandb", c.get("wandb_project")),
        "tensorboard": c.get("use_tensorboard"),
        "mlflow": c.get("use_mlflow"),
    }
    trackers = [name for name in is_on if is_on[name]]
    c.set("trackers", trackers or None, "use_wandb", "use_tensorboard", "use_mlflow")


def _packing(c: Conversion, trainer: str) -> None:
    """Records how Axolotl packs rows, from which the batch size is worked out later."""
    if c.get("pretraining_dataset") and (c.get("sample_packing") or c.get("pretraining_sample_concatenation", True)):
        c.packing = Packing("pretraining_dataset", splits_rows=True)
    elif c.get("sample_packing") and trainer == "sft":
        switches = ("flash_attention", "flex_attention", "xformers_attention", "sage_attention")
        takes_long_rows = any(map(c.get, switches)) or c.get("attn_implementation", "sdpa") not in ("sdpa", "eager")
        joined = 1
        if not c.get("multipack_real_batches", not takes_long_rows):  # then a micro-batch is one long sequence
            joined = int(c.get("micro_batch_size", 1))
        c.packing = Packing("sample_packing", joined=joined, max_rows=int(c.get("sample_packing_bin_size", 200)))
    if c.packing:
        c.set("trainer.batch_size", None, "sample_packing", "pretraining_sample_concatenation")


def _method(c: Conversion, method: str | None) -> None:
    """Converts the keys of the `rl` method, or of a reward model."""
    if method:
        c.copy("trainer.beta", "rl_beta")
    if method == "grpo":
        convert_grpo(c, c.under("trl"))
        convert_rewards(c, c.under("trl"))
        c.copy("preprocessing.chat_template_args", "trl.chat_template_kwargs")
    elif method in ("dpo", "ipo"):
        convert_dpo_loss(c, "dpo_loss_type", "dpo_loss_weights")
        c.copy("trainer.label_smoothing", "dpo_label_smoothing")
        if method == "ipo":
            c.set("trainer.loss", method)
    elif method == "orpo":
        c.set("trainer.loss", method)
        c.copy("trainer.beta", "orpo_alpha")
    elif method == "simpo":
        c.set("trainer.loss", method)
        c.copy("trainer.target_margin", "simpo_gamma")
        c.copy("trainer.sft_weight", "cpo_alpha", 1)
    elif method == "kto":
        c.copy("trainer.good_weight", "kto_desirable_weight")
        c.copy("trainer.bad_weight", "kto_undesirable_weight")
    elif c.get("reward_model"):
        c.copy("trainer.centring", "center_rewards_coefficient")
    others = "rl_beta orpo_alpha simpo_gamma cpo_alpha kto_*_weight center_rewards_coefficient"
    c.not_needed("that is for another trainer", others)
