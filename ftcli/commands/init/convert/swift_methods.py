"""Converts ms-swift's choice of training method, and the arguments that only `swift rlhf` has."""

from typing import Any

from ftcli.commands.init.convert import swift_data, trl
from ftcli.commands.init.convert.ledger import Conversion
from ftcli.commands.init.convert.modelscope import model_place

_TRAINERS = {"dpo": "dpo", "orpo": "dpo", "simpo": "dpo", "kto": "kto", "rm": "reward", "gkd": "gkd", "grpo": "grpo"}
_OTHER_METHODS = {
    "multi_turn_scheduler": "way to run ms-swift's multi-turn schedulers",
    "use_gym_env": "way to run ms-swift's environments",
    "gym_env": "way to run ms-swift's environments",
    "reward_model_plugin": "way to run ms-swift's plugins",
    "teacher_model_server": "client for a teacher under `swift deploy`; trainer.teacher_server takes vLLM's",
    "teacher_adapters": "teacher with an adapter",
    "reward_adapters": "reward model with a separate adapter",
    "ld_alpha": "LD-DPO",
    "sync_ref_model": "reference that follows the policy",
    "advantage_reweight": "RLSD",
    "sdar_loss_coef": "SDAR",
    "kl_in_reward": "KL penalty inside the reward",
    "delta": "two-sided clipping",
    "off_policy_sequence_mask_delta": "masking of off-policy samples",
    "stop_words": "stop words in training",
    "structured_outputs_regex": "constrained sampling",
}
_REWARDS: dict[str, dict[str, Any]] = {
    "accuracy": {"type": "math"},
    "format": {"type": "regex", "pattern": r"(?s)\A<think>.*</think>\s*<answer>.*</answer>\Z"},
}
# An args.json has the arguments of every method. Those of the method in use are settled before these patterns apply.
_NOT_NEEDED = {
    "that is for another method": "num_ppo_epochs kl_coef cliprange* vf_coef gamma lam num_mini_batches "
    "local_rollout_forward_batch_size num_sample_generations response_length max_completion_length beta cpo_alpha "
    "simpo_gamma *desirable_weight lmbda num_generations num_iterations epsilon importance_sampling_level "
    "advantage_estimator top_entropy_quantile",
    "this configures a feature that is not in use": "cosine_*_len* repetition_n_grams repetition_max_penalty tau_* "
    "ref_model_sync_steps ref_model_mixup_alpha completion_length_limit_scope max_resample_times teacher_kl_coef "
    "teacher_tag_key rlsd_* sdar_gate_beta real_tau fipo_* rollout_importance_sampling_threshold discopop_tau",
    "ftcli samples in the training process, unless trainer.sampling.engine is vllm": "use_vllm vllm_* sleep_level "
    "move_model_batches offload_model offload_optimizer enable_flattened_weight_sync async_generate "
    "rollout_importance_sampling_mode",
    "the engine places the teacher": "teacher_deepspeed offload_teacher_model",
}


def convert_trainer(c: Conversion) -> str:
    """Converts the choice of method, and returns ftcli's trainer for it."""
    if c.get("command") == "pt":
        c.defaults |= {"use_chat_template": False, "loss_scale": "all"}
    if c.get("command") != "rlhf" and not c.get("rlhf_type"):
        if not c.get("command") and not c.get("swift_version"):
            c.warn("trainer.type", "the config is taken to be for swift sft. If not, convert the script that runs it")
        c.set("trainer.type", "sft", "command")
        return "sft"
    method = _method(c)
    if method not in _TRAINERS:
        c.refuse("rlhf_type", f"{method} trainer")
    c.refuse_any(_OTHER_METHODS)
    c.defaults["temperature"] = 0.9
    c.defaults["loss_scale"] = "default" if method == "orpo" else "last_round"
    # Of these three names for the longest sample, the first that is given counts.
    longest = c.get("response_length") or c.get("max_new_tokens") or c.get("max_completion_length", 512)
    c.defaults["max_completion_length"] = longest
    if "max_completion_length" in c.config:
        c.config["max_completion_length"] = longest
    c.set("trainer.type", _TRAINERS[method], "command", "rlhf_type")
    return _TRAINERS[method]


def _method(c: Conversion) -> str:
    """Returns the method of `swift rlhf`. ms-swift records simpo as a loss of cpo."""
    if c.get("rlhf_type") == "cpo" and c.get("loss_type") == "simpo":
        return "simpo"
    return str(c.get("rlhf_type", "dpo"))


def convert(c: Conversion, trainer: str) -> None:
    """Converts the arguments of the method. Call it after the batch size is converted."""
    if trainer == "sft":
        c.choice("loss_type", (None, "cross_entropy"), "loss")
        c.set("trainer.loss", None, "loss_type")
        return
    if trainer == "dpo":
        _pairs(c, _method(c))
    elif trainer == "gkd":
        _gkd(c)
    elif trainer == "grpo":
        _grpo(c)
    else:
        trl.convert_method(c, trainer)
    if _method(c) in ("dpo", "kto") or (c.recipe.get("trainer.beta") and trainer == "grpo"):
        _reference(c)
    if trainer in ("gkd", "grpo"):
        c.set("trainer.sampling.max_new_tokens", None, "response_length", "max_new_tokens")
    c.settle_by_tables(_NOT_NEEDED, {})


def _pairs(c: Conversion, method: str) -> None:
    """Converts dpo, orpo and simpo, which are losses of one trainer in ftcli."""
    c.copy("trainer.beta", "beta", 2.0 if method == "simpo" else 0.1)
    c.copy_if_on("trainer.label_smoothing", "label_smoothing")
    if method == "dpo":
        trl.convert_dpo_loss(c, "loss_type", "loss_weights")
        c.copy_if_on("trainer.sft_weight", "rpo_alpha")
        return
    c.choice("loss_type", (None, method), f"loss for {method}")
    c.set("trainer.loss", method, "loss_type")
    if method == "simpo":
        c.copy("trainer.target_margin", "simpo_gamma", 1)
        c.copy("trainer.sft_weight", "cpo_alpha", 1)


def _reference(c: Conversion) -> None:
    """Converts the reference. ms-swift's has only the ref_adapters, where ftcli's has the adapter that is trained."""
    if c.get("ref_model") not in (None, c.get("model")):
        c.set("trainer.reference", model_place(c, "ref_model"), "ref_model")
    elif c.get("adapters") and not c.get("ref_adapters"):
        c.set("trainer.reference", c.recipe["base_model.name"])
    elif c.get("ref_adapters", []) != c.get("adapters", []):
        c.refuse("ref_adapters", "reference with another adapter", "Merge it, and set trainer.reference to the result.")
    c.not_needed("the reference is the policy before training", "ref_model", "ref_adapters")
    if c.get("ref_model_revision") == c.get("model_revision"):
        c.not_needed("the reference is the policy before training", "ref_model_revision")


def _gkd(c: Conversion) -> None:
    """Converts distillation. ms-swift has one temperature, for both the samples and the loss."""
    if not c.get("teacher_model"):
        c.refuse(
            "teacher_model",
            "conversion for self-distillation",
            "Name a teacher, or write a recipe with trainer.teacher_context.",
        )
    c.set("trainer.teacher", model_place(c, "teacher_model"), "teacher_model")
    c.copy("trainer.beta", "beta", 0.5)
    c.copy("trainer.on_policy", "lmbda", 0.5)
    c.copy("trainer.temperature", "temperature")
    c.copy_if_on("trainer.teacher_samples", "seq_kd")
    c.copy_if_on("trainer.teacher_top_k", "gkd_logits_topk")
    if c.get("gkd_logits_topk"):
        c.warn("gkd_logits_topk", "ftcli also counts the probability outside the top k")
    c.copy_if_on("trainer.sft_weight", "sft_alpha")
    if not (c.recipe["trainer.on_policy"] or c.get("seq_kd")):  # nothing is sampled
        return
    c.only_as({"repetition_penalty": 1})
    trl.convert_sampling(c)


def _grpo(c: Conversion) -> None:
    """Converts grpo, whose arguments are mostly TRL's."""
    c.refuse_any({"teacher_model": "grpo with a teacher"})
    c.choice("advantage_estimator", (None, "grpo"), "advantage estimator")
    if c.get("top_entropy_quantile", 1) < 1:
        c.refuse("top_entropy_quantile", "masking of tokens by their entropy")
    c.defaults |= {"beta": 0.04, "loss_type": "grpo"}
    step = c.recipe["trainer.batch_size"]
    accumulation = c.get("gradient_accumulation_steps", 1)
    c.defaults["generation_batch_size"] = step // accumulation * c.get("steps_per_generation", accumulation)
    c.set("trainer.batch_size", None, "steps_per_generation")
    trl.convert_grpo(c, c)
    c.copy_if_on("trainer.mask_cut_off", "overlong_filter")
    c.set_if_on("trainer.resample", c.get("max_resample_times", 3), "dynamic_sample")
    _rewards(c)
    if c.get("chord_sft_dataset"):
        _chord(c)


def _rewards(c: Conversion) -> None:
    """Converts the reward functions, and then the reward models, which is the order of their weights."""
    rewards = []
    for name in c.get("reward_funcs", []):
        if name not in _REWARDS:
            c.refuse("reward_funcs", f"reward like {name}", "Remove it, and add it to the recipe as a Python function.")
        rewards.append(_REWARDS[name])
    if "accuracy" in c.get("reward_funcs", []):
        c.warn("reward_funcs", "math checks a sample's last expression, where accuracy looks in <answer> or \\boxed")
    for index in range(len(c.get("reward_model", []))):
        rewards.append({"type": "model", "name": model_place(c, f"reward_model.{index}")})
    if not rewards:
        c.refuse("reward_funcs", "way to get rewards from ms-swift's rollout server", "Name the rewards here.")
    weights = c.get("reward_weights")
    if weights:
        if len(weights) != len(rewards):
            c.refuse("reward_weights", f"use for {len(weights)} weights", f"Give {len(rewards)}, one for each reward.")
        rewards = [reward | {"weight": weight} for reward, weight in zip(rewards, weights, strict=True)]
    c.set("trainer.rewards", rewards, "reward_funcs", "reward_model", "reward_weights")


def _chord(c: Conversion) -> None:
    """Converts CHORD. ms-swift takes a batch of expert rows on each device for each micro-batch."""
    experts = swift_data.convert_data_sets(c, "chord_sft_dataset", "sft")
    if len(experts) > 1:
        c.refuse("chord_sft_dataset", "CHORD on several data sets", "Join them.")
    c.set("trainer.chord.expert", experts[0], "chord_sft_dataset")
    key = "chord_sft_per_device_train_batch_size"
    c.set("trainer.chord.batch_size", c.get(key, 1) * c.get("gradient_accumulation_steps", 1) * c.devices, key)
    c.copy("trainer.chord.peak", "chord_mu_peak")
    c.copy("trainer.chord.valley", "chord_mu_valley")
    c.copy("trainer.chord.warmup", "chord_mu_warmup_steps")
    c.copy("trainer.chord.decay", "chord_mu_decay_steps")
    c.copy("trainer.chord.phi", "chord_enable_phi_function")
