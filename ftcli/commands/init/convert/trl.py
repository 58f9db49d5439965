"""Converts a config of TRL's command line, with the defaults of TRL 1.20. It does not name its trainer."""

import re
from typing import Any

from ftcli.commands.init.convert import sources
from ftcli.commands.init.convert import trainer_arguments as shared
from ftcli.commands.init.convert.ledger import NULL, Conversion, Packing, names_in
from ftcli.commands.init.survey import TASKS
from ftcli.data.formats.detect import as_template
from ftcli.data.formats.messages import holds_messages

_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward": 1e-4, "gkd": 2e-5, "grpo": 1e-6}
_TELLING_KEYS = {
    "grpo": ("reward_funcs", "num_generations", "reward_model_name_or_path"),
    "gkd": ("teacher_model_name_or_path", "lmbda"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "reward": ("center_rewards_coefficient",),
    "dpo": ("beta", "label_smoothing", "precompute_ref_log_probs"),
}
_DPO_LOSSES = ("sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down")
_REWARDS: dict[str, dict[str, Any]] = {
    "accuracy_reward": {"type": "math"},
    "reasoning_accuracy_reward": {"type": "math"},
    "think_format_reward": {"type": "regex", "pattern": r"(?s)\A<think>(?!.*<think>).*?</think>"},
}
# TRL's defaults that are not "off". ftcli trains as these do.
_USUAL = {"f_divergence_type": "reverse_kl", "dataset_kwargs.add_special_tokens": True}
_USUAL_IN_GRPO = {
    "repetition_penalty": 1,
    "top_entropy_quantile": 1,
    "multi_objective_aggregation": "sum_then_normalize",
}
_NOT_NEEDED = {
    "trained weights are fp32, and the rest are in trainer.precision": "dtype torch_dtype model_init_kwargs.*dtype",
    "attention is chosen and checked at start-up": "model_init_kwargs.attn_implementation",
    "nf4 always quantises its scales too": "use_bnb_nested_quant",
    "this configures a feature that is not in use": "f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha "
    "ref_model_sync_steps sapo_* vespo_* entropy_coef_* entropy_target packing_strategy",
}


def convert(c: Conversion, trainer: str | None) -> None:
    """Fills in the recipe. `trainer` is what the command line gives; without it, the trainer is guessed."""
    trainer = trainer or _guessed_trainer(c)
    c.devices = int(c.get("num_processes", c.devices))
    c.set("trainer.type", trainer)
    c.set("engine.processes", c.get("num_processes"), "num_processes")
    _model(c, trainer)
    _data(c, trainer)
    _text(c, trainer)
    shared.convert_length(c, "per_device_train_batch_size", "num_train_epochs", 8, 3)
    convert_method(c, trainer)
    shared.convert_optimizer(c, "optim", "lr_scheduler_type", "linear", _RATES[trainer])
    if c.nullable("max_grad_norm", 1) is None:
        c.set("optimizer.max_grad_norm", NULL)
    c.copy_if_on("trainer.router_balancing", "router_aux_loss_coef")
    shared.convert_precision(c)
    shared.convert_intervals(c)
    shared.convert_engine(c)
    if re.search(r"zero[1-3]", str(c.get("accelerate_config"))):
        shared.convert_deepspeed(c, "accelerate_config")
    c.translate("engine.type", "accelerate_config", {"*fsdp*": "fsdp", "*_gpu*": None, "*zero*": None})
    sources.convert_streaming(c, "streaming", "dataset_streaming")
    c.only_as(_USUAL)
    c.settle_by_tables(_NOT_NEEDED, {})
    c.translate("adapter.dropout", "disable_dropout", {"True": None})
    c.differs("--devices gives the devices of all machines", "num_machines")
    shared.convert_the_rest(c)


def _guessed_trainer(c: Conversion) -> str:
    """Guesses the trainer from the config's file name, or else from its keys, and warns of that."""
    words = re.findall("[a-z]+", c.path.stem.lower())
    for name in {"rloo", "ppo", "cpo", "orpo", "prm", "xpo"}.intersection(words):
        c.refuse("its name", f"conversion for TRL's {name} trainer")
    by_keys = (name for name, keys in _TELLING_KEYS.items() if any(c.get(key) is not None for key in keys))
    trainer = next((word for word in words if word in TASKS), None) or next(by_keys, "sft")
    c.warn("trainer.type", f"the config does not name its trainer, and is taken to be for {trainer}; see --trainer")
    return trainer


def _model(c: Conversion, trainer: str) -> None:
    """Converts the base model, its quantisation and the adapter."""
    shared.convert_base_model(c, "model_name_or_path", "model_revision")
    shared.convert_load_in_bits(c)
    c.translate("base_model.quantization", "bnb_4bit_quant_type", {"nf4": None})
    if not c.get("use_peft"):
        c.not_needed("use_peft is off", "lora_* use_rslora use_dora")
        return
    c.set("adapter.type", "lora", "use_peft", "lora_task_type")
    c.copy("adapter.r", "lora_r", 16)
    c.copy("adapter.alpha", "lora_alpha", 32)
    if trainer == "sft":
        c.copy("adapter.dropout", "lora_dropout", 0.05)
    if trainer == "grpo" and not c.get("disable_dropout"):
        c.differs("grpo trains without dropout", "lora_dropout")
    c.not_needed(f"{trainer} trains without dropout", "lora_dropout")
    shared.convert_targets(c, "lora_target_modules", ["q_proj", "v_proj"])
    if not c.get("lora_target_modules"):
        c.warn("lora_target_modules", "q_proj and v_proj are used, which is peft's default for most model families")
    c.set_if_on("adapter.experts", True, "lora_target_parameters")
    c.copy("adapter.modules_to_save", "lora_modules_to_save")
    c.copy_if_on("adapter.rslora", "use_rslora")
    c.copy_if_on("adapter.dora", "use_dora")


def _data(c: Conversion, trainer: str) -> None:
    """Converts the data sets and the order of their rows."""
    c.streams = bool(c.get("streaming") or c.get("dataset_streaming"))
    train_keys = ("dataset_name", "dataset_config", "dataset_train_split")
    if c.get("datasets"):
        c.set("data.train", _mixture(c))
        c.copy("data.eval", "test_split_size")
        c.not_needed("TRL reads datasets in its place", *train_keys, "dataset_test_split")
    elif c.get("dataset_name") or c.data:
        place = {"path": c.get("dataset_name"), "name": c.get("dataset_config"), "split": c.get("dataset_train_split")}
        c.set("data.train", sources.locate(c.under("dataset_name"), place), *train_keys)
        if c.get("dataset_name") and c.get("eval_strategy") not in (None, False, "no"):
            place["split"] = c.get("dataset_test_split", "test")
            evaluated = sources.locate(c.under("dataset_test_split"), place, is_train=False)
            c.set("data.eval", evaluated, "dataset_test_split")
        c.not_needed("TRL holds no rows out here", "dataset_test_split test_split_size")
    if trainer == "grpo":
        c.set("data.shuffle", None, "shuffle_dataset")
        if not c.nullable("shuffle_dataset", True):
            c.set("data.shuffle", False)
        return
    orders = {"random": None, "sequential": False, "group_by_length": None}
    default_order = "sequential" if trainer == "kto" else None
    c.translate("data.shuffle", "train_sampling_strategy", orders, default_order)
    if c.get("train_sampling_strategy") == "group_by_length":
        c.warn("train_sampling_strategy", "the rows are shuffled, and not grouped by length")
    if c.get("shuffle_dataset"):
        c.recipe.pop("data.shuffle", None)
    c.set("data.shuffle", None, "shuffle_dataset")


def _mixture(c: Conversion) -> list[dict[str, Any]]:
    """Returns the sources of `datasets`. A fraction is a share of the mixture, which takes no row twice."""
    entries = c.get("datasets")
    if c.data:
        c.not_needed("the command line gives the data", "datasets")
        return sources.locate(c, {})
    located = []
    for index, entry in enumerate(entries):
        data_set = c.under(f"datasets.{index}")
        located.append(sources.locate(data_set, entry))
        data_set.converted_to_data(*sources.PLACE_KEYS, "fraction")
        data_set.close()
    if all(entry.get("fraction") is None for entry in entries):
        return [source for files in located for source in files]
    if any(len(files) > 1 for files in located):
        c.refuse("datasets", "fraction of several files together", "Join the files, or give a glob.")
    wanted = [(files[0], entry["fraction"]) for files, entry in zip(located, entries, strict=True)]
    wanted = [(source, fraction) for source, fraction in wanted if fraction > 0]
    scale = min(sources.row_count(c, "datasets.fraction", source) / fraction for source, fraction in wanted)
    return [source | sources.first_rows(source, round(fraction * scale)) for source, fraction in wanted]


def _text(c: Conversion, trainer: str) -> None:
    """Converts the keys that turn a row into tokens."""
    length = c.nullable("max_length", None if trainer == "grpo" else 1024)
    c.set("preprocessing.global_max_sequence_length", length, "max_length")
    if trainer == "reward":
        c.set("preprocessing.overflow", "drop")
    c.translate("preprocessing.overflow", "truncation_mode", {"keep_start": None, "keep_end": "truncate_prompt"})
    if c.get("truncation_mode") == "keep_end":
        c.warn(
            "truncation_mode", "a longer row loses the start of its prompt's text, and keeps the chat template's tokens"
        )
    if str(c.get("chat_template_path")).endswith((".jinja", ".j2")):
        c.copy_path("preprocessing.chat_template", "chat_template_path")
    c.copy("preprocessing.chat_template_args", "chat_template_kwargs")
    if c.get("eos_token"):
        c.special_tokens["eos_token"] = c.get("eos_token")
        c.not_needed("the tokenizer's are used", "eos_token")
    convert_packing(c, trainer)
    if "data.train" in c.recipe:
        convert_what_is_trained(c, trainer, c.recipe["data.train"][0])


def convert_packing(c: Conversion, trainer: str) -> None:
    """Records how TRL packs rows, from which the batch size is worked out later."""
    if trainer == "sft" and c.get("packing"):
        splits_rows = c.get("packing_strategy", "bfd") != "bfd"
        c.packing = Packing("packing", splits_rows)
        c.set("trainer.batch_size", None, "packing", "packing_strategy")


def convert_what_is_trained(c: Conversion, trainer: str, source: dict[str, Any]) -> None:
    """Converts which tokens are trained. TRL decides that by the rows' format, so the rows are read.

    Text gets no chat template, and a whole conversation is all trained.
    """
    c.set("preprocessing.train_on", None, "assistant_only_loss", "completion_only_loss")
    c.set("data.text", None, "dataset_text_field")
    survey = sources.try_survey(c, source)
    if survey:
        fields = survey.records[0].fields
        read = [fields.get(name) for name in ("messages", "conversations", "prompt", "completion", "chosen")]
        is_chat = any(map(holds_messages, read))
        has_prompt = "prompt" in fields or not (is_chat or c.get("dataset_text_field", "text") in fields)
    else:
        is_chat = not c.get("dataset_text_field")
        has_prompt = trainer != "sft" or c.get("completion_only_loss") is not None
        if not is_chat:
            guess = "raw text"
        elif has_prompt:
            guess = "a prompt and a completion"
        else:
            guess = "whole conversations"
        cause = f"the rows cannot be read, and their format decides what TRL trains. They are taken to be {guess}"
        c.warn(source["path"], f"{cause}; convert again where they can be read")
    is_text = trainer == "sft" and not is_chat and not has_prompt
    splits_rows = c.packing is not None and c.packing.splits_rows
    if is_text:
        c.set("data.text", as_template(c.get("dataset_text_field", "text")))
        if not splits_rows:
            c.set("preprocessing.split_documents", False)
        return
    sources.require_no_other_columns(c.under("dataset"), source, "tools", "template_args", "material", "history")
    if splits_rows:
        c.warn("packing_strategy", "a row over max_length loses its end, where TRL goes on in the next sequence")
    if not is_chat:
        c.set("preprocessing.chat_template", "none")
    trains_prompts = c.get("completion_only_loss") is False or not has_prompt
    if trainer == "sft" and trains_prompts and not c.get("assistant_only_loss"):
        c.set("preprocessing.train_on", "everything")


def convert_method(c: Conversion, trainer: str) -> None:
    """Converts the keys that only this trainer has."""
    if trainer == "sft":
        c.choice("loss_type", (None, "nll", "chunked_nll"), "loss")
    if trainer in ("sft", "kto"):
        c.translate("trainer.loss", "loss_type", {"*nll": None, "kto": None})
    if trainer in ("dpo", "kto"):
        c.copy("trainer.beta", "beta")
    if trainer == "dpo":
        convert_dpo_loss(c, "loss_type", "loss_weights")
        c.copy_if_on("trainer.label_smoothing", "label_smoothing")
    if trainer == "kto":
        c.copy("trainer.good_weight", "desirable_weight")
        c.copy("trainer.bad_weight", "undesirable_weight")
    if trainer == "reward":
        c.copy("trainer.centring", "center_rewards_coefficient")
    if trainer == "gkd":
        c.set("trainer.teacher", c.place(c.get("teacher_model_name_or_path", "")), "teacher_model_name_or_path")
        c.copy("trainer.beta", "beta", 0.5)
        c.copy("trainer.on_policy", "lmbda", 0.5)
        c.copy("trainer.teacher_samples", "seq_kd")
        c.copy("trainer.sampling.temperature", "temperature", 0.9)
        c.copy("trainer.sampling.max_new_tokens", "max_new_tokens", 128)
    if trainer == "grpo":
        convert_grpo(c, c)
        convert_rewards(c, c)


def convert_dpo_loss(c: Conversion, key: str, weights: str) -> None:
    """Converts dpo's loss at `key`, which may be in a list. Several losses, or `weights` but [1], are refused."""
    names = names_in(c.get(key, "sigmoid"))
    if len(names) > 1 or names[0] not in _DPO_LOSSES:
        c.refuse(key, f"{' with '.join(names)} loss")
    c.only_as({weights: [1]})
    c.set("trainer.loss", names[0], key)


def convert_grpo(c: Conversion, grpo: Conversion) -> None:
    """Converts TRL's keys for grpo but the rewards, which are in the view `grpo`. Axolotl has them in a section.

    Call it after the batch size is converted: TRL's counts samples, and ftcli's counts prompts.
    """
    group_size = int(grpo.get("num_generations", 8))
    grpo.set("trainer.group_size", group_size, "num_generations")
    samples = grpo.get("generation_batch_size", c.recipe["trainer.batch_size"])
    if samples != c.recipe["trainer.batch_size"]:
        grpo.warn(
            "generation_batch_size", "ftcli trains on a whole generation batch in one step, so the run has fewer steps"
        )
    grpo.set("trainer.batch_size", max(1, int(samples) // group_size), "generation_batch_size")
    c.arithmetic.append(f"For grpo that is then divided by the {group_size} samples of a prompt")
    grpo.only_as(_USUAL_IN_GRPO)
    regexes = ("vllm_guided_decoding_regex", "vllm_structured_outputs_regex")
    grpo.refuse_any(dict.fromkeys(regexes, "constrained sampling"))
    if grpo is c and c.nullable("max_completion_length", 512) is None:
        c.refuse("max_completion_length", "samples without a limit", "Write a number.")
    convert_sampling(grpo)
    losses = {"grpo": "grpo", "dapo": "dapo", "dr_grpo": "dr_grpo", "bnpo": "dapo"}
    # For cispo, TRL's epsilon_high is the largest ratio itself, and not its distance from 1.
    largest_ratio = grpo.get("epsilon_high") or 0
    if grpo.get("num_iterations", 1) > 1 and largest_ratio > 1:
        losses["cispo"] = "cispo"
    grpo.translate("trainer.loss", "loss_type", losses)
    if grpo.get("loss_type") == "bnpo":
        grpo.warn(
            "loss_type",
            "dapo is used instead of bnpo. It divides by the step's tokens, where bnpo divides by a micro-batch's "
            "tokens",
        )
    scalings = {"True": "group", "False": "none", "group": "group", "batch": "batch", "none": "none"}
    grpo.translate("trainer.scale_rewards", "scale_rewards", scalings)
    grpo.copy("trainer.beta", "beta")
    grpo.copy("trainer.mask_cut_off", "mask_truncated_completions")
    grpo.copy("trainer.updates", "num_iterations")
    if c.recipe.get("trainer.loss") == "cispo":
        grpo.set("trainer.clip_high", largest_ratio - 1, "epsilon_high")
        grpo.copy("trainer.ratio", "importance_sampling_level")
    elif c.recipe.get("trainer.updates", 1) > 1:
        grpo.copy("trainer.clip_low", "epsilon")
        grpo.copy("trainer.clip_high", "epsilon_high", grpo.get("epsilon"))
        grpo.copy("trainer.ratio", "importance_sampling_level")
    clipping = "epsilon epsilon_high importance_sampling_level"
    grpo.not_needed("it clips nothing with this loss and number of updates", clipping)
    reason = "ftcli samples in the training process, unless trainer.sampling.engine is vllm"
    c.not_needed(reason, "vllm use_transformers_* cache_implementation")
    grpo.not_needed(reason, "vllm_* use_vllm reward_num_workers")


def convert_sampling(c: Conversion) -> None:
    """Converts how samples are drawn."""
    c.copy("trainer.sampling.max_new_tokens", "max_completion_length", 512)
    c.copy("trainer.sampling.temperature", "temperature")
    c.copy("trainer.sampling.top_p", "top_p")
    c.set("trainer.sampling.top_k", max(0, c.get("top_k", 0)) or None, "top_k")


def convert_rewards(c: Conversion, grpo: Conversion) -> None:
    """Converts the reward model, the reward functions and their weights."""
    rewards: list[dict[str, Any]] = []
    if c.get("reward_model_name_or_path"):
        rewards.append({"type": "model", "name": c.place(c.get("reward_model_name_or_path"))})
    for name in grpo.get("reward_funcs", []):
        module, _, function = name.rpartition(".")
        if not module and name not in _REWARDS:
            grpo.refuse("reward_funcs", f"reward like {name}")
        file = c.place(f"{module.replace('.', '/')}.py")
        rewards.append(_REWARDS.get(name) or {"type": "python", "function": f"{file}:{function}"})
    for index, weight in enumerate(grpo.get("reward_weights", [])[: len(rewards)]):
        rewards[index] = rewards[index] | {"weight": weight}
    c.set("trainer.rewards", rewards, "reward_model_name_or_path")
    grpo.set("trainer.rewards", None, "reward_funcs", "reward_weights")
