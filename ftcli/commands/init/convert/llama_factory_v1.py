"""Converts a config of LLaMA-Factory's v1 trainer, which has other keys and defaults. A YAML file lists its data."""

from pathlib import Path
from typing import Any

from ftcli.commands.init.convert import sources
from ftcli.commands.init.convert import trainer_arguments as shared
from ftcli.commands.init.convert.ledger import THE_SECTION, Conversion, Packing, read_config
from ftcli.commands.init.convert.llama_factory import convert_method, convert_quantization

_COLUMNS: dict[str, dict[str, str]] = {
    "alpaca": {"prompt": "{instruction}{input}", "fallback_prompt": "{instruction}", "completion": "{output}"},
    "sharegpt": {"messages": "conversations"},
    "pair": {"chosen": "{chosen}", "rejected": "{rejected}"},
}
_NOT_NEEDED = {
    "nothing is generated in training": "sample_backend max_new_tokens",
    "a run's model is always saved for transformers": "save_ckpt_as_hf",
    "ftcli plans memory, and micro-batches never change the result": "enable_activation_checkpointing init_config",
}


def convert(c: Conversion) -> None:
    """Fills in the recipe, or raises if the config is for a method that ftcli does not have."""
    entries = _entries(c)
    if c.get("model_class") == "cls":
        trainer = "reward"
    elif any(entry.get("converter") == "pair" for entry in entries):
        trainer = "dpo"
    else:
        trainer = "sft"
    c.set("trainer.type", trainer, "model_class")
    c.set("data.train", [_source(c, entry) for entry in entries], "train_dataset")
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
    c.copy("optimizer.momentum", "optim_config.momentum")
    c.copy("optimizer.nesterov", "optim_config.nesterov")
    c.copy("optimizer.newton_schulz_steps", "optim_config.ns_steps")
    c.copy("optimizer.betas", "optim_config.adamw_betas")
    c.copy("optimizer.epsilon", "optim_config.adamw_eps")
    c.set("optimizer.schedule", "constant")
    c.set("optimizer.warmup", 0)
    shared.convert_precision(c)
    shared.convert_intervals(c)
    if c.get("dist_config.config_file"):
        shared.convert_deepspeed(c, "dist_config.config_file")
    c.translate("engine.type", "dist_config.name", {"fsdp*": "fsdp", "deepspeed": c.recipe.get("engine.type")})
    c.settle_by_tables(_NOT_NEEDED, {"the engine and the optimizer run without this": "dist_config optim_config"})
    shared.convert_the_rest(c)


def _model(c: Conversion, trainer: str) -> None:
    """Converts the base model, its quantisation and the adapter."""
    shared.convert_base_model(c, "model")
    convert_quantization(c.under("quant_config"), "name")
    if not c.choice("peft_config.name", (None, "lora"), "tuning"):
        return
    c.set("adapter.type", "lora", "peft_config.name")
    if trainer == "sft":
        c.copy("adapter.dropout", "peft_config.lora_dropout", 0.05)
    c.not_needed(f"{trainer} trains without dropout", "peft_config.lora_dropout")
    c.copy("adapter.r", "peft_config.r", 8)
    c.copy("adapter.alpha", "peft_config.lora_alpha", 16)
    shared.convert_targets(c, "peft_config.target_modules")
    c.copy("adapter.modules_to_save", "peft_config.modules_to_save")
    c.copy("adapter.dora", "peft_config.use_dora")
    c.copy("adapter.rslora", "peft_config.use_rslora")


def _entries(c: Conversion) -> list[Conversion]:
    """Returns a view of each data set in the YAML file that the config names."""
    index = Path(c.place(c.get("train_dataset")))
    if index.suffix != ".yaml":
        c.refuse("train_dataset", "reader for v1's messages", "Give a YAML file that lists data sets with converters.")
    entries = list(read_config(index).items())
    if c.data:
        del entries[1:]
    return [c.include(index, str(name), entry) for name, entry in entries]


def _source(c: Conversion, entry: Conversion) -> dict[str, Any]:
    """Converts a data set to a source of the recipe."""
    converter = entry.get("converter")
    if converter not in _COLUMNS:
        c.refuse("train_dataset", f"reader for v1's own messages, which {entry.section} holds")
    keys = entry.get(THE_SECTION)
    source = sources.locate(entry, {"path": keys["path"], "split": keys.get("split")})[0]
    if converter == "alpaca":  # v1 reads a system column if the rows have it
        survey = sources.try_survey(c, source)
        if survey is None:
            entry.warn(THE_SECTION, "the rows cannot be read, so they are taken to have no column system")
        source["system"] = "{system}" if survey and "system" in survey.samples else None
    source |= _COLUMNS[converter]
    if converter == "sharegpt":
        entry.warn("converter", "a conversation is one row here, where v1 makes a row of each of its answers")
    if entry.get("size"):
        source |= sources.resampled(entry, "size", source, entry.get("size"))
    if entry.get("weight"):
        source["weight"] = source.get("weight", 1) * entry.get("weight")
    sources.require_no_other_columns(entry, source, "tools")
    entry.converted_to_data("path source split converter size weight")
    entry.differs("the rows are all read before training", "streaming")
    entry.close()
    return source
