"""Converts ms-swift's arguments, with the defaults of ms-swift 4.6. A run's args.json lists every one of them."""

import math
from pathlib import Path

from ftcli.commands.init.convert import sources, swift_arguments, swift_data, swift_methods
from ftcli.commands.init.convert import trainer_arguments as shared
from ftcli.commands.init.convert.ledger import Conversion, Fate, Packing, read_config
from ftcli.commands.init.convert.modelscope import model_place
from ftcli.errors import InputError

_DEFAULTS = {"weight_decay": 0.1, "adam_beta2": 0.95, "report_to": ["tensorboard"], "save_steps": 500}
_OTHER_METHODS = {
    "sampler_type": "conversion for swift sample, which does not train",
    "micro_batch_size": "conversion for Megatron-SWIFT",
    "cached_dataset": "reader for ms-swift's stored tokens",
    "enable_dft_loss": "DFT loss",
    "lisa_activated_layers": "LISA",
    "rope_scaling": "setting that rescales RoPE",
    "max_model_len": "setting that rescales RoPE",
    "init_strategy": "training from scratch",
    "freeze_llm": "training of the vision encoder alone",
    "freeze_parameters_ratio": "freezing of chosen layers",
    "freeze_parameters_regex": "freezing of chosen layers",
    "trainable_parameters_regex": "freezing of chosen layers",
    "response_prefix": "setting that starts each answer with given text",
    "interleave_prob": "mixing of data sets by probabilities",
    "custom_dataset_info": "reader for ms-swift's list of data sets",
    "custom_register_path": "way to run ms-swift's plugins",
    "external_plugins": "way to run ms-swift's plugins",
}
_TASKS = {
    "seq_cls": shared.NO_HEAD_CONVERSION.format("classify"),
    "embedding": shared.NO_HEAD_CONVERSION.format("embed"),
    "reranker": shared.NO_HEAD_CONVERSION.format("rerank"),
    "generative_reranker": "reranker that answers yes or no; trainer.type rerank trains a head",
}
# A pattern here must match no key that changes the rows, the tokens or the loss: such a key would go unnoticed.
_NOT_NEEDED = {
    "ms-swift records that about the run": "swift_version rank *_world_size model_suffix model_info model_meta "
    "model_dir ckpt_dir template_meta hub training_args _val_dataset_exists _teacher_use_disable_adapter",
    "ftcli finds the classes from the model's files": "*model_type check_model enable_npu_model_patch tuner_backend "
    "local_repo_path label_names",
    "attention and the other kernels are chosen and checked at start-up": "attn_impl experts_impl use_logits_to_keep",
    "rows are never padded, and shared prefixes are computed once": "padding_side",
    "rows are tokenised on every core, and again when they change": "load_from_cache_file lazy_tokenize "
    "download_mode dataloader_in_order shuffle_buffer_size accelerator_config.dispatch_batches",
    "a bad row stops the run, unless data.on_error is skip": "strict",
    "trained weights are fp32, and the rest are in trainer.precision": "lora_dtype bnb_4bit_compute_dtype",
    "the run folder has its own layout": "add_version create_checkpoint_symlink safe_serialization max_shard_size "
    "use_flash_ckpt",
    "every step is logged, and `ftcli report` draws the curves": "acc_strategy enable_channel_loss "
    "eval_do_concat_batches wandb_log_unique_prompts",
    "that is for generating": "max_new_tokens temperature top_k top_p repetition_penalty num_beams stream",
    "ftcli starts its own processes": "launcher device_groups use_cpu zero_hpz_partition_size ENV.*_VISIBLE_DEVICES "
    "ENV.MASTER_* ENV.NODE_RANK ENV.NPROC_PER_NODE ENV.NNODES",
    "set that in the shell, as before": "ENV.*_ALLOC_CONF ENV.*_NUM_THREADS ENV.NCCL_* ENV.HF_* ENV.WANDB_* "
    "ENV.PATH ENV.*_PATH ENV.PYTHON* ENV.TOKENIZERS_*",
    "video and audio are not trained": "ENV.VIDEO_* ENV.FPS* ENV.ENABLE_AUDIO_OUTPUT",
    "this configures a feature that is not in use": "lora_ga_* fourier_* boft_* vera_* adapter_act adapter_length "
    "adalora_* llamapro_* reft_* lisa_step_interval stopping_strategy model_name model_author packing_strategy "
    "packing_length length_column_name ENV.CELOSS_PARALLEL_SIZE",
}
_DIFFERENCES = {
    "the vision encoder trains at optimizer.learning_rate": "vit_lr aligner_lr",
    "the model's processor sets the smallest size": "ENV.MIN_PIXELS ENV.IMAGE_MIN_TOKEN_NUM",
    "ftcli does not read this variable, so whatever it changed in ms-swift is not carried over": "ENV",
    "the trainer and evaluation sections say what is measured and saved, and when": "eval_use_evalscope eval_dataset* "
    "eval_limit eval_generation_config extra_eval_args eval_metric early_stop_interval",
}


def convert(c: Conversion, base_model: str | None, devices: int | None) -> None:
    """Fills in the recipe. `base_model` and `devices` are what the command line gives."""
    c.config = swift_arguments.with_types(c)
    if c.get("model_kwargs"):  # ms-swift makes environment variables of these
        variables = {name.upper(): value for name, value in c.config.pop("model_kwargs").items()}
        c.config["ENV"] = c.get("ENV", {}) | variables
    c.defaults |= _DEFAULTS
    trainer = swift_methods.convert_trainer(c)
    if trainer != "reward" and c.get("task_type") in _TASKS:
        c.refuse("task_type", _TASKS[c.get("task_type")])
    c.refuse_any(_OTHER_METHODS)
    c.set("trainer.type", None, "task_type", "num_labels")
    _base_model(c, base_model)
    _adapter(c, trainer)
    swift_data.convert(c, trainer)
    _images(c)
    _length(c, trainer, devices)
    swift_methods.convert(c, trainer)
    _optimizer(c)
    _precision(c)
    _intervals(c)
    _engine(c)
    sources.convert_streaming(c, "streaming")
    c.not_needed("the recipe names Hub ids and paths", "use_hf", "ENV.USE_HF")
    _settle_unused(c)
    c.settle_by_tables(_NOT_NEEDED, _DIFFERENCES)
    shared.convert_the_rest(c)


def _settle_unused(c: Conversion) -> None:
    """Settles the options of features that are off. An args.json has a value for each, which needs no warning."""
    switches = {
        "galore_*": c.get("use_galore"),
        "swanlab_*": "swanlab" in c.get("report_to"),
        "hub_strategy": c.get("push_to_hub"),
        "data_seed": c.get("data_seed", 42) != 42,
        "metric_for_best_model greater_is_better": c.get("load_best_model_at_end"),
    }
    for patterns, is_on in switches.items():
        if not is_on:
            c.not_needed("this configures a feature that is not in use", patterns)


def _base_model(c: Conversion, given: str | None) -> None:
    """Converts the base model and its quantisation. A model that is `given` is used in its place."""
    c.set("base_model.name", given or model_place(c, "model"))
    c.settle(Fate.CONVERTED, "base_model.name", "model")
    if c.get("model_revision") == "master":
        c.not_needed("that is ModelScope's name for main", "model_revision")
    else:
        c.copy("base_model.revision", "model_revision")
    method = c.get("quant_method")
    if method not in (None, "bnb"):
        c.refuse("quant_method", f"training on {method.upper()} weights", "Use the unquantised model, with bnb.")
    if method:
        c.translate("base_model.quantization", "quant_bits", {4: "nf4", 8: "int8"})
        c.set("base_model.quantization", None, "quant_method")
    if method and c.get("quant_bits") == 4:
        c.translate("base_model.quantization", "bnb_4bit_quant_type", {"nf4": None})
        c.translate("base_model.quantization", "bnb_4bit_use_double_quant", {"True": None})
    c.not_needed("nothing is in 4 bits", "quant_bits bnb_4bit_quant_type bnb_4bit_use_double_quant")


def _adapter(c: Conversion, trainer: str) -> None:
    """Converts the kind of tuning, and LoRA's settings."""
    key = "train_type" if c.get("train_type") else "tuner_type"
    if key == "train_type":
        c.warn(key, "that is from ms-swift 3, and the defaults here are those of ms-swift 4.6")
    if c.choice(key, ("lora", "full"), "tuning", "lora") == "full":
        c.set("adapter.type", None, key)
        c.not_needed("there is no adapter", "lora_* target_* modules_to_save init_weights")
        return
    c.set("adapter.type", "lora", key)
    c.set_if_on("adapter.experts", True, "target_parameters")
    if trainer == "sft":
        c.copy("adapter.dropout", "lora_dropout", 0.05)
    c.not_needed(f"{trainer} trains without dropout", "lora_dropout")
    c.copy("adapter.lora_plus", "lorap_lr_ratio")
    c.only_as({"lora_bias": "none"})
    if c.get("adapters"):
        if len(c.get("adapters")) > 1:
            c.refuse("adapters", "stacking of adapters", "Merge all but the last into the model.")
        c.set("adapter.path", c.place(c.get("adapters.0")), "adapters")
        c.not_needed("the saved adapter's settings are used", "lora_* target_* modules_to_save init_weights use_*ora")
        return
    c.copy("adapter.r", "lora_rank", 8)
    c.copy("adapter.alpha", "lora_alpha", 32)
    if "all-linear" in c.get("target_modules", []) and len(c.get("target_modules")) > 1:
        c.refuse("target_modules", "all-linear together with other layers", "Name each of the layers.")
    shared.convert_targets(c, "target_regex" if c.get("target_regex") else "target_modules")
    c.not_needed("target_regex is read in its place", "target_modules")
    groups = {"all-embedding", "all-norm"}.intersection(c.get("modules_to_save", []))
    if groups:
        c.refuse("modules_to_save", f"name {min(groups)}", "Name the modules, such as embed_tokens or norm.")
    c.copy_if_on("adapter.modules_to_save", "modules_to_save")
    c.copy_if_on("adapter.dora", "use_dora")
    c.copy_if_on("adapter.rslora", "use_rslora")
    if c.get("init_weights") is True:
        c.not_needed("ftcli always trains this way", "init_weights")
    c.differs("the adapter starts as plain LoRA does", "init_weights")


def _images(c: Conversion) -> None:
    """Converts the size of images, and which parts of the vision encoder train."""
    limits = {key: c.get(key) for key in ("max_pixels", "ENV.MAX_PIXELS", "ENV.IMAGE_MAX_TOKEN_NUM") if c.get(key)}
    if "ENV.IMAGE_MAX_TOKEN_NUM" in limits:
        side = 28 if "Qwen2" in c.recipe["base_model.name"] else 32
        limits["ENV.IMAGE_MAX_TOKEN_NUM"] *= side**2
        c.arithmetic.append(f"An image's token is taken to be {side} x {side} pixels")
    # In an args.json, ms-swift has listed the encoder's parts here.
    is_listed_by_swift = "swift_version" in c.config and "is_multimodal=True" in c.get("model_meta", "")
    for key in filter(c.get, ("freeze_parameters", "trainable_parameters")):
        if not is_listed_by_swift or any("language" in name or ".layers" in name for name in c.get(key)):
            c.refuse(key, "freezing of chosen layers")
        c.warn(key, "ftcli assumes that these modules are the parts that freeze_vit and freeze_aligner freeze")
        c.set("trainer.train_vision", None, key)
    if not swift_data.may_have_images(c):
        c.not_needed("the data has no images", "freeze_vit freeze_aligner", *limits)
        return
    c.set("preprocessing.max_image_pixels", min(limits.values(), default=None), *limits)
    shared.convert_train_vision(c, "freeze_vit", "freeze_aligner")


def _length(c: Conversion, trainer: str, devices: int | None) -> None:
    """Converts the batch size and the length of the run. By default, ms-swift accumulates up to 16 rows."""
    c.devices = devices or _processes(c)
    if trainer != "grpo":
        rows = c.get("per_device_train_batch_size", 1) * c.devices
        c.defaults["gradient_accumulation_steps"] = math.ceil(16 / rows)
    shared.convert_length(c, "per_device_train_batch_size", "num_train_epochs", 1, 3)
    if c.get("max_epochs") and "trainer.epochs" in c.recipe:
        c.set("trainer.epochs", min(c.get("max_epochs"), c.recipe["trainer.epochs"]), "max_epochs")
    elif c.get("max_epochs"):
        c.refuse("max_epochs", "limit in epochs beside one in steps", "Remove max_epochs or max_steps.")
    if c.get("packing"):
        if c.get("packing_length") not in (None, c.get("max_length")):
            c.refuse("packing_length", "packing to another length than max_length")
        c.packing = Packing("packing")
        c.set("trainer.batch_size", None, "packing")


def _processes(c: Conversion) -> int:
    """Returns how many processes ms-swift ran. Without a launcher that is one, however many GPUs it could see."""
    try:
        if c.get("launcher"):
            return _launched_processes(c.under("launcher"))
        if c.get("global_world_size"):
            return int(c.get("global_world_size"))
        if c.get("command") or c.get("ENV.NPROC_PER_NODE"):
            return int(c.get("ENV.NPROC_PER_NODE", 1)) * int(c.get("ENV.NNODES", 1))
    except (InputError, KeyError, TypeError, ValueError) as error:
        cause = f"{c.path} does not say in plain numbers how many processes train, and the batch size depends on that."
        raise InputError(f"{cause}\n  Give --devices, counting those of all machines.") from error
    return c.devices


def _launched_processes(launcher: Conversion) -> int:
    if launcher.get("name") == "accelerate":
        return int(launcher.get("num_processes") or _accelerate_config(launcher)["num_processes"])
    if launcher.get("name") == "deepspeed":
        machines = launcher.get("num_nodes") if launcher.get("hostfile") else 1
        return int(launcher.get("num_gpus")) * int(machines)
    return int(launcher.get("nproc_per_node", 1)) * int(launcher.get("nnodes", 1))


def _accelerate_config(launcher: Conversion) -> dict[str, int | str]:
    """Reads the file that accelerate was launched with, if it was."""
    if launcher.get("name") != "accelerate" or not launcher.get("config_file"):
        return {}
    return read_config(Path(launcher.place(launcher.get("config_file"))))


def _optimizer(c: Conversion) -> None:
    """Converts the optimizer. ms-swift's own key for it prevails over transformers'."""
    rate = 1e-4 if "adapter.type" in c.recipe else 1e-5
    shared.convert_optimizer(c, "optim", "lr_scheduler_type", "cosine", rate)
    names = {"muon": "muon", "muonclip": "muon_clip", "default": None, "lorap": None, "multimodal": None}
    c.translate("optimizer.type", "optimizer", names)
    c.copy_if_on("trainer.router_balancing", "router_aux_loss_coef")


def _precision(c: Conversion) -> None:
    """Converts the precision. Unless bf16 and fp16 are given, the weights' type sets them, and float32 means fp16."""
    dtype = c.get("torch_dtype")
    if dtype:
        c.defaults |= {"bf16": dtype == "bfloat16", "fp16": dtype != "bfloat16"}
    c.set("trainer.precision", None, "torch_dtype")
    shared.convert_precision(c)


def _intervals(c: Conversion) -> None:
    """Converts when the run evaluates and saves. By default, it evaluates whenever it saves."""
    c.defaults["eval_strategy"] = c.get("save_strategy", "steps")
    c.defaults["eval_steps"] = c.get("save_steps")
    shared.convert_intervals(c)
    if c.get("early_stop_interval") and "trainer.eval_every" in c.recipe:
        c.set("trainer.keep_best", c.get("metric_for_best_model", "loss").removeprefix("eval_"))
        c.copy("trainer.early_stopping", "early_stop_interval")
        c.warn("early_stop_interval", "ftcli counts this in evaluations, and the best step is saved as the model")


def _engine(c: Conversion) -> None:
    """Converts the choice of FSDP or DeepSpeed, which accelerate's file may make too, and sequence parallelism."""
    shared.convert_engine(c)
    size = c.get("sequence_parallel_size", 1)
    if size == 1 or not any(source.get("images") for source in c.recipe.get("data.train", ())):
        c.set("engine.sequence_parallel", size if size > 1 else None, "sequence_parallel_size")
    kind = _accelerate_config(c.under("launcher")).get("distributed_type")
    if kind in ("FSDP", "DEEPSPEED"):
        c.set("engine.type", str(kind).lower(), "launcher.config_file")
        c.warn("launcher.config_file", "only its engine and its number of processes are read")
