"""A config of Axolotl's, with the defaults of Axolotl 0.19."""

from typing import Any

from ftcli.commands.init.convert import trainer_arguments as shared
from ftcli.commands.init.convert.ledger import Conversion, Fate, literal, renamed
from ftcli.commands.init.convert.trl import convert_dpo_loss, convert_grpo, hub_files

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
}
_TRAINERS = {"dpo": "dpo", "ipo": "dpo", "orpo": "dpo", "simpo": "dpo", "kto": "kto", "grpo": "grpo"}
# Stanford Alpaca's format (Taori et al. 2023), for a row with an input and for one without.
_ALPACA = {
    "prompt": "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
    "fallback_prompt": "Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n### Response:\n",
    "completion": "{output}",
}
_USUAL_FIELDS = {"role", "from", "content", "value", "system", "user", "assistant", "human", "gpt", "thinking"}
_NOT_NEEDED = {
    "the classes are found from the model's own files": "model_type tokenizer_type processor_type cls_model_config "
    "tokenizer_use_fast tokenizer_legacy num_labels lora_fan_in_fan_out base_model_config",
    "nothing is padded": "special_tokens.pad_token resize_token_embeddings_to_32x",
    "the stop token is found from the chat template": "eot_tokens",
    "MXFP4 checkpoints are dequantised": "model_quantization_config*",
    "every key is checked": "strict",
    "the WANDB_ variables set that": "wandb_*",
    "the MLFLOW_ variables set that": "mlflow_*",
    "`hf auth login` sets that": "hf_use_auth_token",
    "the same types as bf16 and fp16 say": "bfloat16 float16 torch_dtype",
}


def convert(c: Conversion) -> None:
    """Fills in the recipe, or raises if the config is for a method that ftcli does not have."""
    c.refuse_any(_OTHER_METHODS)
    if c.get("processor_type") and c.get("skip_prepare_dataset"):
        c.refuse("processor_type", "training on images or audio")
    if (method := c.get("rl")) and method not in _TRAINERS:
        c.refuse("rl", f"{method} trainer")
    trainer = "reward" if c.get("reward_model") else _TRAINERS.get(method, "sft")
    c.set("trainer.type", trainer, "rl", "reward_model")
    _model(c, trainer)
    _data(c, trainer)
    shared.convert_length(c, "micro_batch_size", "num_epochs", 1, 1)
    if c.get("batch_size") and not c.get("gradient_accumulation_steps"):
        c.set("trainer.batch_size", c.get("batch_size") * c.devices, "batch_size")
    _method(c, method)
    shared.convert_optimizer(c, "optimizer", "lr_scheduler", "cosine", None)
    if c.get("warmup_steps") is None and c.get("warmup_ratio") is None and c.get("lr_scheduler") != "constant":
        c.set("optimizer.warmup", 0.03)
    shared.convert_precision(c)
    shared.convert_intervals(c)
    shared.convert_engine(c)
    switches = {"wandb": "use_wandb", "tensorboard": "use_tensorboard", "mlflow": "use_mlflow"}
    trackers = [name for name, key in switches.items() if c.get(key, name == "wandb" and c.get("wandb_project"))]
    c.set("trackers", trackers or None, *switches.values())
    if all(any(word in name for word in ("liger", "cut_cross", "kernels")) for name in c.get("plugins", [])):
        c.settle(Fate.NOT_NEEDED, "ftcli has fused kernels of its own", "plugins")
    c.not_needed(_NOT_NEEDED)
    shared.convert_the_rest(c)


def _model(c: Conversion, trainer: str) -> None:
    c.set("base_model.name", c.place(c.get("base_model")), "base_model")
    c.copy("base_model.revision", "revision_of_model")
    c.set("base_model.trust_remote_code", c.get("trust_remote_code") or None, "trust_remote_code")
    if (adapter := c.get("adapter")) not in (None, "", "lora", "qlora"):
        c.refuse("adapter", f"{adapter} adapter")
    bits = "nf4" if c.get("load_in_4bit") else "int8" if c.get("load_in_8bit") else None
    c.set("base_model.quantization", bits, "load_in_4bit", "load_in_8bit")
    if not adapter:
        c.not_needed({"there is no adapter": "lora_* peft_*"})
        return
    c.set("adapter.type", "lora", "adapter")
    c.set(
        "adapter.dropout", (trainer == "sft" and c.get("lora_dropout")) or None, *["lora_dropout"] * (trainer == "sft")
    )
    c.settle(Fate.NOT_NEEDED, f"{trainer} trains without dropout", "lora_dropout")
    c.copy("adapter.lora_plus", "loraplus_lr_ratio")
    if folder := c.get("lora_model_dir"):
        c.set("adapter.path", c.place(folder), "lora_model_dir")
        c.not_needed({"the saved adapter brings its own": "lora_r lora_alpha lora_target_* lora_modules_to_save"})
        return
    c.copy("adapter.r", "lora_r")
    c.copy("adapter.alpha", "lora_alpha")
    if c.get("lora_target_linear"):
        c.set("adapter.target_modules", "all-linear", "lora_target_linear")
        if not {"embed_tokens", "lm_head"}.intersection(c.get("lora_target_modules", [])):
            c.settle(Fate.CONVERTED, "adapter.target_modules", "lora_target_modules")
    else:
        shared.convert_targets(c, "lora_target_modules")
    c.set("adapter.experts", bool(c.get("lora_target_parameters")) or None, "lora_target_parameters")
    c.copy("adapter.modules_to_save", "lora_modules_to_save")
    c.set("adapter.dora", c.get("peft_use_dora") or None, "peft_use_dora")
    c.set("adapter.rslora", c.get("peft_use_rslora") or None, "peft_use_rslora")


def _data(c: Conversion, trainer: str) -> None:
    section = "pretraining_dataset" if c.get("pretraining_dataset") else "datasets"
    if not isinstance(c.get(section, []), list):
        c.config[section] = [{"path": c.get(section)} if isinstance(c.get(section), str) else c.get(section)]
    train = [one for index in range(len(c.get(section, []))) for one in _sources(c, f"{section}.{index}", trainer)]
    tests = [one for i in range(len(c.get("test_datasets", []))) for one in _sources(c, f"test_datasets.{i}", trainer)]
    is_plain = [source.pop("is_plain") for source in (*train, *tests)]
    c.set("data.train", train or None)
    c.set("data.eval", tests or c.get("val_set_size") or None, "val_set_size")
    c.set("data.deduplicate", c.get("dataset_exact_deduplication") or None, "dataset_exact_deduplication")
    c.set("data.shuffle", False if c.get("curriculum_sampling") else None, "curriculum_sampling")
    c.settle(Fate.NOT_NEEDED, "the rows of all sources are shuffled together", "shuffle_merged_datasets")
    c.copy("preprocessing.global_max_sequence_length", "sequence_len", 512)
    added = [*c.get("special_tokens.additional_special_tokens", []), *_listed(c.get("tokens"))]
    keys = "special_tokens.additional_special_tokens", *["tokens"] * isinstance(c.get("tokens"), list)
    c.set("preprocessing.new_special_tokens", added or None, *keys)
    c.settle(Fate.UNSUPPORTED, "the tokenizer's own are used", "special_tokens.[beu]??_token", "tokens")
    if all("text" in source for source in train):
        c.not_needed({"raw text has no chat template, and is all trained": "chat_template* train_on_inputs"})
        return
    strategies = {"drop": "drop", "truncate": "truncate", "raise": "error"}
    c.translate("preprocessing.overflow", "excess_length_strategy", strategies, "drop")
    c.set("preprocessing.train_on", "everything" if c.get("train_on_inputs") else None, "train_on_inputs")
    if all(is_plain):
        c.set("preprocessing.chat_template", "none")
        c.not_needed({"these rows' formats use no chat template": "chat_template*"})
    else:
        _chat_template(c, mixed=any(is_plain))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _chat_template(c: Conversion, mixed: bool) -> None:
    name = str(c.get("chat_template", "tokenizer_default"))
    own = c.get("chat_template_jinja")
    if own and "{" in own:
        c.files[".jinja"] = own
        c.set("preprocessing.chat_template", ".jinja", "chat_template", "chat_template_jinja")
    else:
        chosen = c.place(own) if own else "chatml_tools" if name == "chatml" else None
        c.set("preprocessing.chat_template", chosen, "chat_template", "chat_template_jinja")
    if not (own or name == "chatml" or name.startswith("tokenizer_default")):
        c.notes.append(
            f"The tokenizer's chat template stands for Axolotl's {name}; a base model may need a .jinja file"
        )
    if mixed:
        c.notes.append("Rows that Axolotl gives no chat template get one here, as the other sources need it")
    c.copy("preprocessing.chat_template_args", "chat_template_kwargs")
    if system := c.get("default_system_message"):
        c.set("data.system", literal(system), "default_system_message")


def _sources(c: Conversion, key: str, trainer: str) -> list[dict[str, Any]]:
    """One data set, as a source for each of its files. `is_plain` says that its format has no chat template."""
    one = c.get(key)
    files = one.get("data_files") or []
    paths = [hub_files(c, one["path"], file) for file in ([files] if isinstance(files, str) else files)]
    is_whole = not paths and not c.place(one["path"]).startswith("/")
    hub = {"config": one.get("name"), "split": one.get("split"), "revision": one.get("revision")} if is_whole else {}
    ours = "data.eval" if key.startswith("test") else "data.train"
    c.settle(Fate.CONVERTED, ours, *(f"{key}.{name}" for name in ("path", "data_files", "name", "revision")))
    if is_whole or one.get("split") == "train":
        c.settle(Fate.CONVERTED, ours, f"{key}.split")
    c.settle(Fate.NOT_NEEDED, "a file's format goes by its extension", f"{key}.ds_type")
    columns = _columns(c, key, one, trainer)
    c.settle(Fate.CONVERTED, ours, f"{key}.type")
    return [{"path": path, **hub, **columns} for path in paths or [c.place(one["path"])]]


def _columns(c: Conversion, key: str, one: dict[str, Any], trainer: str) -> dict[str, Any]:
    kind = one.get("type") or ("pretrain" if key.startswith("pretraining") else "chat_template")
    if isinstance(kind, dict):
        return _own_format(kind) | {"is_plain": True}
    if kind in ("completion", "pretrain"):
        c.settle(Fate.CONVERTED, "data.text", f"{key}.field", f"{key}.text_column")
        return {"text": f"{{{one.get('field') or one.get('text_column') or 'text'}}}", "is_plain": True}
    if kind == "alpaca":
        return _ALPACA | {"is_plain": True}
    family = kind.partition(".")[0].partition(":")[0]
    if family not in ("alpaca", "chat_template", "bradley_terry", "chatml", "llama3", "zephyr", "passthrough"):
        c.refuse(
            f"{key}.type", f"format {kind}, which is Python code there; data.prompt and data.completion take its place"
        )
    if family not in ("chat_template", "bradley_terry"):
        c.settle(
            Fate.UNSUPPORTED, f"the columns of {kind} are read, under the tokenizer's chat template", f"{key}.type"
        )
    for name in (
        name for name in c.leaf_keys() if name.startswith((f"{key}.message_", f"{key}.roles", f"{key}.field_think"))
    ):
        values = c.get(name) if isinstance(c.get(name), list) else [c.get(name)]
        is_usual = values == ["assistant"] if name.endswith("roles_to_train") else set(values) <= _USUAL_FIELDS
        c.settle(Fate.NOT_NEEDED, "messages are read so anyway", *[name] * is_usual)
    c.settle(Fate.NOT_NEEDED, "the template's field for reasoning is found", f"{key}.template_thinking_key")
    fields = {"messages": one.get("field_messages"), "tools": one.get("field_tools")}
    if trainer in ("dpo", "reward"):
        fields |= {side: one.get(f"field_{side}") and f"{{{one[f'field_{side}']}}}" for side in ("chosen", "rejected")}
    c.settle(Fate.CONVERTED, "data.train", *(f"{key}.field_{name}" for name in fields))
    return fields | {"is_plain": False}


def _own_format(kind: dict[str, Any]) -> dict[str, Any]:
    """A format that the config spells out, with the names of its columns."""
    names = ("system", "instruction", "input", "output", "prompt", "chosen", "rejected", "completion")
    columns = {name: f"{{{kind.get(f'field_{name}') or name}}}" for name in names}
    if kind.keys() & {"field_chosen", "chosen_format", "field_completion", "completion_format"}:
        sides = ("chosen", "rejected") if kind.keys() & {"field_chosen", "chosen_format"} else ("completion",)
        texts = {name: renamed(kind.get(f"{name}_format") or f"{{{name}}}", columns) for name in ("prompt", *sides)}
        return texts | {"label": kind.get("field_label")}
    system = columns["system"] if kind.get("field_system") else literal(kind.get("system_prompt") or "")
    opening = renamed(kind.get("system_format") or "{system}", {"system": system}) if system else ""
    prompt = opening + renamed(kind.get("format") or "{instruction} {input} ", columns)
    fallback = opening + renamed(kind.get("no_input_format") or "{instruction} ", columns)
    return {
        "prompt": prompt,
        "fallback_prompt": fallback if columns["input"] in prompt else None,
        "completion": columns["output"],
    }


def _method(c: Conversion, method: str | None) -> None:
    if method == "grpo":
        convert_grpo(c, "trl.")
    elif method in ("dpo", "ipo"):
        convert_dpo_loss(c, "dpo_loss_type")
        c.set("trainer.loss", "ipo" if method == "ipo" else None)
        c.copy("trainer.label_smoothing", "dpo_label_smoothing")
    elif method in ("orpo", "simpo"):
        c.set("trainer.loss", method)
        c.copy("trainer.beta", "orpo_alpha")
        c.copy("trainer.target_margin", "simpo_gamma")
        c.copy("trainer.sft_weight", "cpo_alpha", 1 if method == "simpo" else None)
    if method:
        c.copy("trainer.beta", "rl_beta")
    c.copy("trainer.good_weight", "kto_desirable_weight")
    c.copy("trainer.bad_weight", "kto_undesirable_weight")
    c.copy("trainer.centring", "center_rewards_coefficient")
