"""A config of LLaMA-Factory's v1 trainer, which has keys and defaults of its own. A YAML file lists its data sets."""

from pathlib import Path
from typing import Any

from ftcli.commands.init.convert import sources
from ftcli.commands.init.convert import trainer_arguments as shared
from ftcli.commands.init.convert.ledger import Conversion, Fate, Packing, read_config
from ftcli.commands.init.convert.llama_factory import convert_method, convert_quantization

_COLUMNS: dict[str, dict[str, str]] = {
    "alpaca": {"prompt": "{instruction}{input}", "fallback_prompt": "{instruction}", "completion": "{output}"},
    "sharegpt": {"messages": "conversations"},
    "pair": {"chosen": "{chosen}", "rejected": "{rejected}"},
}
_NOT_NEEDED = {
    "nothing is generated in training": "sample_backend max_new_tokens",
    "a run's model is always saved for transformers": "save_ckpt_as_hf",
    "memory is planned, and micro-batches never change the result": "enable_activation_checkpointing init_config",
}


def convert(c: Conversion) -> None:
    """Fills in the recipe, or raises if the config is for a method that ftcli does not have."""
    entries = _entries(c)
    has_pairs = any(entry.get("converter") == "pair" for entry in entries.values())
    trainer = "reward" if c.get("model_class") == "cls" else "dpo" if has_pairs else "sft"
    c.set("trainer.type", trainer, "model_class")
    c.set("data.train", [_source(c, key, entry) for key, entry in entries.items()], "train_dataset")
    _model(c, trainer)
    c.copy("preprocessing.global_max_sequence_length", "cutoff_len", 2048)
    shared.convert_length(c, "micro_batch_size", "num_train_epochs", 1, 3)
    c.copy("trainer.batch_size", "global_batch_size")
    convert_method(c, trainer)
    if c.get("batching_strategy") in ("dynamic_batching", "dynamic_padding_free"):
        c.packing = Packing("batching_strategy", joined=int(c.get("micro_batch_size", 1)))
    c.translate("trainer.batch_size", "batching_strategy", dict.fromkeys(("normal", "padding_free", "dynamic_*")))
    c.translate("optimizer.type", "optim_config.name", {"muon": "muon"})
    c.copy("optimizer.learning_rate", "learning_rate", 1e-4)
    c.copy("optimizer.max_grad_norm", "max_grad_norm")
    c.copy("optimizer.weight_decay", "optim_config.wd", 0.01)  # torch's own default
    for ours, theirs in {"momentum": "momentum", "nesterov": "nesterov", "newton_schulz_steps": "ns_steps"}.items():
        c.copy(f"optimizer.{ours}", f"optim_config.{theirs}")
    c.copy("optimizer.betas", "optim_config.adamw_betas")
    c.copy("optimizer.epsilon", "optim_config.adamw_eps")
    c.set("optimizer.schedule", "constant")
    c.set("optimizer.warmup", 0)
    shared.convert_precision(c)
    shared.convert_intervals(c)
    if c.get("dist_config.config_file"):
        shared.convert_deepspeed(c, "dist_config.config_file")
    c.translate("engine.type", "dist_config.name", {"fsdp*": "fsdp", "deepspeed": c.recipe.get("engine.type")})
    c.not_needed(_NOT_NEEDED)
    c.differs({"the engine and the optimizer run without this": "dist_config optim_config"})
    shared.convert_the_rest(c)


def _model(c: Conversion, trainer: str) -> None:
    c.set("base_model.name", c.place(c.get("model")), "model")
    c.set("base_model.trust_remote_code", c.get("trust_remote_code") or None, "trust_remote_code")
    convert_quantization(c, "quant_config.name", "quant_config.")
    if (kind := c.get("peft_config.name")) is None:
        return
    if kind != "lora":
        c.refuse("peft_config.name", f"{kind} tuning")
    c.set("adapter.type", "lora", "peft_config.name")
    if trainer == "sft":
        c.copy("adapter.dropout", "peft_config.lora_dropout", 0.05)
    c.settle(Fate.NOT_NEEDED, f"{trainer} trains without dropout", "peft_config.lora_dropout")
    c.copy("adapter.r", "peft_config.r", 8)
    c.copy("adapter.alpha", "peft_config.lora_alpha", 16)
    shared.convert_targets(c, "peft_config.target_modules")
    c.copy("adapter.modules_to_save", "peft_config.modules_to_save")
    c.copy("adapter.dora", "peft_config.use_dora")
    c.copy("adapter.rslora", "peft_config.use_rslora")


def _entries(c: Conversion) -> dict[str, dict[str, Any]]:
    """Returns the data sets of the config's YAML file, by their keys in the ledger."""
    index = Path(c.place(c.get("train_dataset")))
    if index.suffix != ".yaml":
        c.refuse("train_dataset", "reader for v1's messages", "Give a YAML file that lists data sets with converters.")
    entries = list(read_config(index).items())
    if c.data:
        del entries[1:]
    return {c.include(index, str(name), entry): entry for name, entry in entries}


def _source(c: Conversion, key: str, entry: dict[str, Any]) -> dict[str, Any]:
    if (converter := entry.get("converter")) not in _COLUMNS:
        c.refuse("train_dataset", f"reader for v1's own messages, which {key} holds")
    source = sources.locate(c, key, {"path": entry["path"], "split": entry.get("split")})[0]
    if converter == "alpaca":
        source["system"] = sources.optional_column(c, key, source, "system")
    source |= _COLUMNS[converter]
    if converter == "sharegpt":
        c.warn(f"{key}.converter", "a conversation is one row here, where v1 makes a row of each of its answers")
    if size := entry.get("size"):
        source |= sources.resampled(c, f"{key}.size", source, size)
    if weight := entry.get("weight"):
        source["weight"] = source.get("weight", 1) * weight
    sources.require_no_other_columns(c, key, source, "tools")
    names = ("path", "source", "split", "converter", "size", "weight")
    c.settle(Fate.CONVERTED, "data.train", *(f"{key}.{name}" for name in names))
    c.differs({"the rows are all read before training": f"{key}.streaming"})
    c.close(key)
    return source
