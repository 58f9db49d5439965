"""A config of TRL's command line, with the defaults of TRL 1.20. It does not say which trainer it is for."""

import os
import re
from typing import Any

from ftcli.commands.init.convert import trainer_arguments as shared
from ftcli.commands.init.convert.ledger import Conversion, Fate, names_in
from ftcli.commands.init.survey import TASKS, survey
from ftcli.data.formats.detect import RAW_TEXT
from ftcli.data.formats.messages import holds_messages
from ftcli.recipe.data import Source

_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward": 1e-4, "gkd": 2e-5, "grpo": 1e-6}
_TELLING_KEYS = {
    "grpo": ("reward_funcs", "num_generations", "reward_model_name_or_path"),
    "gkd": ("teacher_model_name_or_path", "lmbda"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "reward": ("center_rewards_coefficient",),
    "dpo": ("beta", "label_smoothing", "precompute_ref_log_probs"),
}
_DPO_LOSSES = {name: name for name in ("sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down")}
_REWARDS: dict[str, dict[str, Any]] = {
    "accuracy_reward": {"type": "math"},
    "reasoning_accuracy_reward": {"type": "math"},
    "think_format_reward": {"type": "regex", "pattern": r"(?s)\A<think>(?!.*<think>).*?</think>"},
}


def convert(c: Conversion, trainer: str | None, data: Source | None) -> None:
    """`trainer` and `data` are those that the command line gives."""
    trainer = trainer or _guessed_trainer(c)
    c.devices = int(c.get("num_processes", c.devices))
    c.set("trainer.type", trainer)
    c.set("engine.processes", c.get("num_processes"), "num_processes")
    _model(c, trainer)
    _data(c, trainer, data)
    shared.convert_length(c, "per_device_train_batch_size", "num_train_epochs", 8, 3)
    _method(c, trainer)
    shared.convert_optimizer(c, "optim", "lr_scheduler_type", "linear", _RATES[trainer])
    shared.convert_precision(c)
    shared.convert_intervals(c)
    shared.convert_engine(c)
    if re.search(r"zero[1-3]", str(c.get("accelerate_config"))):
        shared.convert_deepspeed(c, "accelerate_config")
    c.translate("engine.type", "accelerate_config", {"*fsdp*": "fsdp", "*_gpu*": None, "*zero*": None})
    c.not_needed({"trained weights are fp32, and the rest are in trainer.precision": "dtype torch_dtype"})
    shared.convert_the_rest(c)


def _guessed_trainer(c: Conversion) -> str:
    words = re.findall("[a-z]+", c.path.stem.lower())
    for name in {"rloo", "ppo", "cpo", "orpo", "prm", "xpo"}.intersection(words):
        c.refuse("its name", f"conversion for TRL's {name} trainer")
    by_keys = (name for name, keys in _TELLING_KEYS.items() if any(c.get(key) is not None for key in keys))
    trainer = next((word for word in words if word in TASKS), None) or next(by_keys, "sft")
    c.notes.append(f"The config is taken to be for {trainer}; --trainer says otherwise")
    return trainer


def _model(c: Conversion, trainer: str) -> None:
    c.set("base_model.name", c.get("model_name_or_path") and c.place(c.get("model_name_or_path")), "model_name_or_path")
    c.copy("base_model.revision", "model_revision")
    c.set("base_model.trust_remote_code", c.get("trust_remote_code") or None, "trust_remote_code")
    bits = "nf4" if c.get("load_in_4bit") else "int8" if c.get("load_in_8bit") else None
    c.set("base_model.quantization", bits, "load_in_4bit", "load_in_8bit")
    c.translate("base_model.quantization", "bnb_4bit_quant_type", {"nf4": bits})
    if not c.get("use_peft"):
        c.not_needed({"use_peft is off": "lora_* use_rslora use_dora"})
        return
    c.set("adapter.type", "lora", "use_peft", "lora_task_type")
    c.copy("adapter.r", "lora_r", 16)
    c.copy("adapter.alpha", "lora_alpha", 32)
    if trainer == "sft":
        c.copy("adapter.dropout", "lora_dropout", 0.05)
    c.settle(Fate.NOT_NEEDED, f"{trainer} trains without dropout", "lora_dropout")
    shared.convert_targets(c, "lora_target_modules", ["q_proj", "v_proj"])
    if not c.get("lora_target_modules"):
        c.notes.append("adapter.target_modules is peft's default for most families; all-linear usually learns more")
    c.set("adapter.experts", bool(c.get("lora_target_parameters")) or None, "lora_target_parameters")
    c.copy("adapter.modules_to_save", "lora_modules_to_save")
    c.set("adapter.rslora", c.get("use_rslora") or None, "use_rslora")
    c.set("adapter.dora", c.get("use_dora") or None, "use_dora")


def _data(c: Conversion, trainer: str, data: Source | None) -> None:
    sources = []
    if name := c.get("dataset_name"):
        sources = [{"path": c.place(name), "config": c.get("dataset_config"), "split": c.get("dataset_train_split")}]
        c.settle(Fate.CONVERTED, "data.train", "dataset_name", "dataset_config", "dataset_train_split")
    for index, one in enumerate(c.get("datasets", [])):
        files = one.get("data_files")
        where = hub_files(c, one["path"], files) if isinstance(files, str) else c.place(one["path"])
        sources.append(
            {"path": where, "config": one.get("name"), "split": one.get("split"), "weight": one.get("fraction")}
        )
        converted = ("path", "name", "split", "fraction", *["data_files"] * isinstance(files, str))
        c.settle(Fate.CONVERTED, "data.train", *(f"datasets.{index}.{key}" for key in converted))
    c.set("data.train", sources or None)
    c.copy("data.eval", "test_split_size")
    if c.get("dataset_name") and c.get("eval_strategy") not in (None, False, "no"):
        c.set("data.eval", [sources[0] | {"split": c.get("dataset_test_split", "test")}], "dataset_test_split")
    c.copy("preprocessing.global_max_sequence_length", "max_length", None if trainer == "grpo" else 1024)
    c.set("preprocessing.overflow", "drop" if trainer == "reward" else None)
    c.translate("preprocessing.overflow", "truncation_mode", {"keep_start": "truncate", "keep_end": "truncate_prompt"})
    if str(c.get("chat_template_path")).endswith((".jinja", ".j2")):
        c.set("preprocessing.chat_template", c.place(c.get("chat_template_path")), "chat_template_path")
    c.copy("preprocessing.chat_template_args", "chat_template_kwargs")
    local = (Source(path=one["path"]) for one in sources if os.path.isabs(one["path"]))
    _what_is_trained(c, trainer, data or next(local, None))


def hub_files(c: Conversion, path: str, files: str) -> str:
    """Where the `data_files` of a data set are: local files for a reader such as json, or else in its repository."""
    if path in ("json", "csv", "parquet", "text", "arrow") or os.path.isabs(c.place(files)):
        return c.place(files)
    return f"{c.place(path)}/{files}" if os.path.isabs(c.place(path)) else f"hf://datasets/{path}/{files}"


def _what_is_trained(c: Conversion, trainer: str, source: Source | None) -> None:
    """TRL decides that from the rows' format, so they are looked at if they are here."""
    if field := c.get("dataset_text_field"):
        c.set("data.text", f"{{{field}}}", "dataset_text_field")
    only_answers = c.get("assistant_only_loss") or c.get("completion_only_loss")
    everything = c.get("completion_only_loss") is False and not only_answers
    if source and source.is_local and not field:
        fields = (seen := survey(source, {})).records[0].fields
        is_chat = any(map(holds_messages, fields.values()))
        if trainer == "sft" and "text" in fields and not is_chat and "prompt" not in fields:
            c.set("data.text", "{text}")
        elif not is_chat and seen.data_format({}, TASKS[trainer]) != RAW_TEXT:
            c.set("preprocessing.chat_template", "none")
        everything |= is_chat and "prompt" not in fields and not only_answers
    elif not field:
        c.notes.append("TRL applies no chat template to plain strings; for such rows, set chat_template to none")
        if trainer == "sft" and not only_answers:
            c.notes.append("TRL trains every token of a messages column; for that, set train_on to everything")
    is_all = everything and trainer == "sft" and "data.text" not in c.recipe
    c.set("preprocessing.train_on", "everything" if is_all else None, "assistant_only_loss", "completion_only_loss")


def _method(c: Conversion, trainer: str) -> None:
    if trainer == "sft" and c.get("loss_type") not in (None, "nll", "chunked_nll"):
        c.refuse("loss_type", f"{c.get('loss_type')} loss")
    if trainer in ("sft", "kto"):
        c.translate("trainer.loss", "loss_type", {"*nll": None, "kto": None})
    if trainer in ("dpo", "kto", "gkd"):
        c.copy("trainer.beta", "beta")
    if trainer == "dpo":
        convert_dpo_loss(c, "loss_type")
        c.set("trainer.label_smoothing", c.get("label_smoothing") or None, "label_smoothing")
    if trainer == "kto":
        c.copy("trainer.good_weight", "desirable_weight")
        c.copy("trainer.bad_weight", "undesirable_weight")
    if trainer == "reward":
        c.copy("trainer.centring", "center_rewards_coefficient")
    if trainer == "gkd":
        c.set("trainer.teacher", c.place(c.get("teacher_model_name_or_path", "")), "teacher_model_name_or_path")
        c.copy("trainer.on_policy", "lmbda")
        c.copy("trainer.teacher_samples", "seq_kd")
        c.copy("trainer.sampling.temperature", "temperature", 0.9)
        c.copy("trainer.sampling.max_new_tokens", "max_new_tokens", 128)
    if trainer == "grpo":
        convert_grpo(c, "")


def convert_dpo_loss(c: Conversion, key: str) -> None:
    """One loss, or a list of one."""
    names = names_in(c.get(key, "sigmoid"))
    if len(names) > 1 or names[0] not in _DPO_LOSSES:
        c.refuse(key, f"{' with '.join(names)} loss")
    c.set("trainer.loss", names[0], key)


def convert_grpo(c: Conversion, under: str) -> None:
    """`under` goes before each key. It comes after the batch size: theirs counts samples, and ours prompts."""
    samples = int(c.get(f"{under}num_generations", 8))
    c.set("trainer.group_size", samples, f"{under}num_generations")
    prompts = int(c.get(f"{under}generation_batch_size", c.recipe["trainer.batch_size"])) // samples
    c.set("trainer.batch_size", max(1, prompts), f"{under}generation_batch_size")
    c.notes.append(f"For grpo that is then divided by the {samples} samples of a prompt")
    c.copy("trainer.sampling.max_new_tokens", f"{under}max_completion_length", 512)
    c.copy("trainer.sampling.temperature", f"{under}temperature")
    c.copy("trainer.sampling.top_p", f"{under}top_p")
    c.set("trainer.sampling.top_k", c.get(f"{under}top_k") or None, f"{under}top_k")
    c.translate("trainer.loss", f"{under}loss_type", {name: name for name in ("grpo", "dapo", "dr_grpo")})
    scalings = {"True": "group", "False": "none", "group": "group", "batch": "batch", "none": "none"}
    c.translate("trainer.scale_rewards", f"{under}scale_rewards", scalings)
    c.copy("trainer.beta", f"{under}beta")
    c.copy("trainer.mask_cut_off", f"{under}mask_truncated_completions")
    c.copy("trainer.updates", f"{under}num_iterations")
    clipping = [f"{under}{name}" for name in ("epsilon", "epsilon_high", "importance_sampling_level")]
    if c.recipe.get("trainer.updates", 1) > 1:
        c.copy("trainer.clip_low", clipping[0])
        c.copy("trainer.clip_high", clipping[1], c.get(clipping[0]))
        c.copy("trainer.ratio", clipping[2])
    c.not_needed({"nothing is clipped with one update on each set of samples": " ".join(clipping)})
    c.not_needed({"ftcli samples in the training process, unless trainer.sampling.engine is vllm": "*vllm*"})
    _rewards(c, under)


def _rewards(c: Conversion, under: str) -> None:
    rewards = [{"type": "model", "name": c.place(name)} for name in filter(None, [c.get("reward_model_name_or_path")])]
    for name in c.get(f"{under}reward_funcs", []):
        module, _, function = name.rpartition(".")
        if not module and name not in _REWARDS:
            c.refuse(f"{under}reward_funcs", f"reward like {name}")
        file = c.place(f"{module.replace('.', '/')}.py")
        rewards.append(_REWARDS.get(name) or {"type": "python", "function": f"{file}:{function}"})
    for index, weight in enumerate(c.get(f"{under}reward_weights", [])[: len(rewards)]):
        rewards[index] = rewards[index] | {"weight": weight}
    c.set("trainer.rewards", rewards, "reward_model_name_or_path", f"{under}reward_funcs", f"{under}reward_weights")
