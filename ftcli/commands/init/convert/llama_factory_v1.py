"""A config of LLaMA-Factory's v1 trainer, which has keys and defaults of its own. A YAML file lists its data sets."""

from typing import Any

from ftcli.commands.init.convert import trainer_arguments as shared
from ftcli.commands.init.convert.ledger import Conversion, Fate, read_config
from ftcli.commands.init.convert.llama_factory import convert_method

_COLUMNS: dict[str, dict[str, str]] = {
    "alpaca": {"prompt": "{instruction}{input}", "fallback_prompt": "{instruction}", "completion": "{output}"},
    "sharegpt": {"messages": "conversations"},
    "pair": {"chosen": "{chosen}", "rejected": "{rejected}"},
}
_NOT_NEEDED = {
    "nothing is generated in training": "sample_backend max_new_tokens",
    "memory is planned, and micro-batches never change the result": "enable_activation_checkpointing init_config",
}


def convert(c: Conversion) -> None:
    """Fills in the recipe, or raises if the config is for a method that ftcli does not have."""
    has_pairs = _data(c)
    trainer = "reward" if c.get("model_class") == "cls" else "dpo" if has_pairs else "sft"
    c.set("trainer.type", trainer, "model_class")
    _model(c, trainer)
    c.copy("preprocessing.global_max_sequence_length", "cutoff_len", 2048)
    shared.convert_length(c, "micro_batch_size", "num_train_epochs", 1, 3)
    c.copy("trainer.batch_size", "global_batch_size")
    convert_method(c, trainer)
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
    shared.convert_the_rest(c)


def _model(c: Conversion, trainer: str) -> None:
    c.set("base_model.name", c.place(c.get("model")), "model")
    c.set("base_model.trust_remote_code", c.get("trust_remote_code") or None, "trust_remote_code")
    c.translate("base_model.quantization", "quant_config.quantization_bit", {4: "nf4", 8: "int8"})
    c.translate("base_model.quantization", "quant_config.name", {"bnb": None, "auto": None})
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


def _data(c: Conversion) -> bool:
    """Returns whether the rows are pairs."""
    entries: dict[str, Any] = read_config(c.place(c.get("train_dataset")))
    sources = []
    for name, entry in entries.items():
        if entry.get("converter") not in _COLUMNS:
            c.refuse("train_dataset", f"reader for v1's own messages, which {name} holds")
        options = {"split": entry.get("split"), "limit": entry.get("size"), "weight": entry.get("weight")}
        sources.append({"path": c.place(entry["path"]), **options, **_COLUMNS[entry["converter"]]})
    c.set("data.train", sources, "train_dataset")
    return any("chosen" in source for source in sources)
