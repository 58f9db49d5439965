"""Lists what TRL, transformers, peft, Axolotl, LLaMA-Factory, ms-swift and Unsloth call our keys and values."""

_THEIR_NAMES = {
    "base_model": "model model_name model_name_or_path model_id model_id_or_path pretrained_model_name_or_path",
    "base_model.revision": "model_revision revision_of_model",
    "base_model.quantization": "load_in_4bit load_in_8bit quantization_bit quant_bits quantization_config "
    "bnb_4bit_quant_type quantisation",
    "adapter": "lora peft use_peft peft_config lora_config finetuning_type train_type tuner_type",
    "adapter.path": "adapter_name_or_path lora_model_dir",
    "adapter.r": "lora_r lora_rank rank",
    "adapter.alpha": "lora_alpha",
    "adapter.dropout": "lora_dropout",
    "adapter.target_modules": "lora_target lora_target_modules lora_target_linear",
    "adapter.experts": "target_parameters lora_target_parameters",
    "trainer.router_balancing": "router_aux_loss_coef moe_aux_loss_coef",
    "adapter.dora": "use_dora peft_use_dora",
    "adapter.rslora": "use_rslora peft_use_rslora",
    "adapter.lora_plus": "loraplus_lr_ratio lorap_lr_ratio",
    "adapter.modules_to_save": "lora_modules_to_save additional_target",
    "data.train": "dataset datasets dataset_name dataset_path data_path data_files train_file train_dataset",
    "data.eval": "eval_dataset val_dataset test_datasets validation_file val_set_size val_size split_dataset_ratio",
    "data.train.first": "max_samples max_train_samples",
    "data.eval.limit": "max_eval_samples",
    "data.system": "system_prompt default_system",
    "data.messages": "field_messages",
    "data.prompt": "field_instruction instruction input",
    "data.fallback_prompt": "no_input_format",
    "data.deduplicate": "dataset_exact_deduplication",
    "data.completion": "field_output response answer output",
    "data.text": "dataset_text_field",
    "data.train.config": "dataset_config subset",
    "data.shuffle": "shuffle_dataset dataset_shuffle",
    "preprocessing.global_max_sequence_length": "cutoff_len sequence_len max_length max_seq_length max_seq_len "
    "max_sequence_length model_max_length block_size",
    "preprocessing.overflow": "truncation truncation_mode truncation_strategy excess_length_strategy",
    "preprocessing.chat_template": "template chat_template_path chat_template_jinja",
    "preprocessing.chat_template_args": "chat_template_kwargs enable_thinking",
    "preprocessing.train_on": "train_on_inputs train_on_prompt completion_only_loss assistant_only_loss mask_history "
    "roles_to_train loss_scale train_on_responses_only",
    "preprocessing.max_image_pixels": "max_pixels image_max_pixels",
    "preprocessing.new_special_tokens": "add_special_tokens additional_special_tokens tokens",
    "trainer": "training training_args",
    "trainer.type": "stage rl rlhf_type",
    "trainer.loss": "loss_type pref_loss",
    "trainer.beta": "pref_beta rl_beta dpo_beta",
    "trainer.reference": "ref_model ref_model_name_or_path",
    "trainer.label_smoothing": "dpo_label_smoothing",
    "trainer.target_margin": "simpo_gamma",
    "trainer.sft_weight": "rpo_alpha pref_ftx cpo_alpha sft_alpha",
    "trainer.good_weight": "desirable_weight kto_chosen_weight kto_desirable_weight",
    "trainer.bad_weight": "undesirable_weight kto_rejected_weight kto_undesirable_weight",
    "trainer.centring": "center_rewards_coefficient centering",
    "trainer.teacher": "teacher_model teacher_model_name_or_path",
    "trainer.on_policy": "lmbda",
    "trainer.teacher_samples": "seq_kd",
    "trainer.rewards": "reward_funcs reward_weights",
    "trainer.group_size": "num_generations",
    "trainer.updates": "num_iterations",
    "trainer.clip_high": "epsilon_high",
    "trainer.ratio": "importance_sampling_level",
    "trainer.mask_cut_off": "mask_truncated_completions overlong_filter",
    "trainer.sampling.max_new_tokens": "max_completion_length",
    "trainer.sampling.engine": "use_vllm vllm_mode",
    "trainer.sampling.url": "vllm_server_base_url vllm_server_host vllm_server_port",
    "trainer.environment": "environment_factory",
    "trainer.max_turns": "max_tool_calling_iterations",
    "trainer.resample": "dynamic_sample max_resample_times",
    "trainer.chord.expert": "chord_sft_dataset",
    "trainer.train_vision": "freeze_vit freeze_aligner freeze_vision_tower finetune_vision_layers",
    "trainer.epochs": "num_train_epochs num_epochs n_epochs",
    "trainer.max_steps": "steps num_steps",
    "trainer.batch_size": "global_batch_size train_batch_size",
    "trainer.activation_checkpointing": "gradient_checkpointing use_gradient_checkpointing",
    "trainer.precision": "bf16 fp16 dtype torch_dtype mixed_precision",
    "trainer.seed": "random_state data_seed",
    "trainer.eval_every": "eval_steps eval_strategy evaluation_strategy eval_interval",
    "trainer.save_every": "save_steps save_strategy save_interval",
    "trainer.keep_checkpoints": "save_total_limit",
    "trainer.keep_best": "metric_for_best_model load_best_model_at_end",
    "trainer.early_stopping": "early_stopping_patience early_stop_interval",
    "engine.type": "deepspeed fsdp fsdp_config distributed_type",
    "engine.processes": "num_processes nproc_per_node num_gpus world_size",
    "engine.offload": "offload_optimizer offload_param cpu_offload",
    "optimizer.type": "optim",
    "optimizer.learning_rate": "lr",
    "optimizer.schedule": "lr_scheduler lr_scheduler_type scheduler",
    "optimizer.warmup": "warmup_steps warmup_ratio",
    "optimizer.max_grad_norm": "gradient_clipping grad_clip clip_grad_norm",
    "optimizer.betas": "adam_beta1 adam_beta2",
    "optimizer.epsilon": "adam_epsilon eps",
    "optimizer.newton_schulz_steps": "ns_steps",
    "optimizer.tau": "qk_clip_tau",
    "output_dir": "out_dir save_dir",
}
KEYS = {theirs: tuple(ours.split(".")) for ours, names in _THEIR_NAMES.items() for theirs in names.split()}

_NO_EQUIVALENT = {
    "Set trainer.batch_size to the records per optimizer step over all devices, and trainer.micro_batch_tokens to "
    "what fits in memory; accumulation follows from the two.": "gradient_accumulation_steps micro_batch_size "
    "per_device_train_batch_size per_device_eval_batch_size eval_batch_size",
    "Remove it: rows are always packed without padding.": "packing sample_packing neat_packing padding_free "
    "pad_to_sequence_len group_by_length",
    "Remove it: rows are tokenised on every core, and again when they change.": "dataset_num_proc "
    "preprocessing_num_workers dataset_processes overwrite_cache dataset_prepared_path",
    "Remove it: the attention function is chosen and checked at start-up.": "attn_implementation flash_attention "
    "flash_attn attn_impl",
    "Remove it: the same command resumes, and --resume-from chooses a checkpoint.": "resume_from_checkpoint "
    "auto_resume_from_checkpoints",
    "List them in trackers, as in trackers: [wandb].": "report_to use_wandb use_tensorboard use_mlflow",
    "Remove it: every step is logged, in metrics.jsonl.": "logging_steps plot_loss",
    "Set trainer.eval_every in epochs: for four in each, write 0.25 epochs.": "evals_per_epoch",
    "Set trainer.save_every in epochs: for two in each, write 0.5 epochs.": "saves_per_epoch checkpoints_per_epoch",
    'Name the column in data.prompt, as in "{question}".': "input_features",
    'Name the column in data.completion, as in "{answer}".': "output_features",
    "Remove it, and pass --overwrite to train.": "overwrite_output_dir",
    "Remove it: the command says what to do, as in ftcli train.": "do_train do_eval do_predict",
}
_ADVICE = {theirs: advice for advice, names in _NO_EQUIVALENT.items() for theirs in names.split()}

ADAPTER_TYPES = {
    "dora": "Write lora, and set adapter.dora to true.",
    "qlora": "Write lora, and set base_model.quantization to nf4.",
    "rslora": "Write lora, and set adapter.rslora to true.",
}
VALUES = {
    "4": "nf4",
    "4bit": "nf4",
    "8": "int8",
    "8bit": "int8",
    "adam": "adamw",
    "adamw_bnb_8bit": "adamw_8bit",
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw",
    "all": "all-linear",
    "bfloat16": "bf16",
    "constant_with_warmup": "constant",
    "cross_entropy": "next_token_softmax_cross_entropy",
    "delete": "drop",
    "float16": "fp16",
    "float32": "fp32",
    "fsdp2": "fsdp",
    "nll": "next_token_softmax_cross_entropy",
    "paged_adamw_8bit": "adamw_8bit",
    "rm": "reward",
    "warmup_stable_decay": "wsd",
    "zero": "deepspeed",
}


def advice_for(section: tuple[str, ...], name: str) -> str | None:
    """Returns what to write in place of another tool's key that has no equivalent here."""
    # ftcli has these two keys as well, with another meaning or in another section.
    if name == "special_tokens" and not section:
        return (
            "List new tokens in preprocessing.new_special_tokens. No pad token is needed, and the stop token is found."
        )
    if name == "type" and section[:1] == ("data",):
        return "Remove it: the data format is found from the columns. For others, set data.prompt and data.completion."
    return _ADVICE.get(name)
