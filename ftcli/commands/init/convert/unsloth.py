"""Converts the settings in a script or a notebook of Unsloth's, with the defaults of Unsloth 2026.8.

The config is made of the calls' keywords. Those of the trainer and its arguments are at the top, as in TRL's configs,
and any other call has a section of its name.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from ftcli.commands.init.convert import trainer_arguments as shared
from ftcli.commands.init.convert import trl, unsloth_data
from ftcli.commands.init.convert.ledger import Conversion
from ftcli.commands.init.convert.python_script import Script
from ftcli.commands.init.convert.python_values import Call, Function, Imported, settings_of
from ftcli.commands.init.draft import InitFlags
from ftcli.commands.init.models import open_config
from ftcli.errors import InputError, listing

_TRAINERS = {
    "SFTTrainer": "sft",
    "UnslothTrainer": "sft",
    "DPOTrainer": "dpo",
    "ORPOTrainer": "dpo",
    "KTOTrainer": "kto",
    "GRPOTrainer": "grpo",
}
_OTHER_TRAINERS = {
    "SentenceTransformerTrainer": shared.NO_HEAD_CONVERSION.format("embed"),
    "Seq2SeqTrainer": "training of encoder-decoder models",
    "Trainer": "conversion for transformers' own Trainer, whose rows the script tokenises",
}
# Unsloth puts these into TRL's configs. transformers' own TrainingArguments keep theirs.
_DEFAULTS = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "weight_decay": 0.001,
    "seed": 3407,
    "optim": "adamw_8bit",
}
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_MLP = ["gate_proj", "up_proj", "down_proj"]
_PRECISIONS = {"*bfloat16": "bf16", "*.float16": "fp16", "float16": "fp16", "*float32": "fp32"}
_OBJECTS = ("model", "args", "tokenizer", "processing_class", "train_dataset", "eval_dataset", "data_collator")
# Statements that leave the model, the data and the trainer as they are, as far as ftcli's run goes.
_HARMLESS = (
    "print pprint display len next iter *for_inference *for_training *.generate* *decode* *.eval *.train "
    "*.print_trainable_parameters *.pad_token *.pad_token_id *.padding_side *.use_cache *.save_pretrained* "
    "*.apply_chat_template apply_chat_template generate *.head *.gradient_checkpointing_enable "
    "train_on_responses_only *Trainer"
)
_NOT_NEEDED = {
    "`hf auth login` sets that": "*.token",
    "ftcli plans memory, and micro-batches never change the result": "*.use_gradient_checkpointing *.device_map* "
    "*.offload_embedding *.unsloth_tiled_mlp get_peft_model.max_seq_length *.temporary_location",
    "attention and the other kernels are chosen and checked at start-up": "*.attn_implementation *.fullgraph "
    "*.unsloth_force_compile",
    "ftcli samples in the training process, unless trainer.sampling.engine is vllm": "*.fast_inference "
    "*.gpu_memory_utilization *.max_lora_rank *.float8_kv_cache",
    "ftcli finds the classes from the model's files": "*.auto_model *.fix_tokenizer *.use_exact_model_name",
    "trainer.seed seeds the adapter too": "*.random_state",
}
_DIFFERENCES = {
    "the optimizer and its schedule run without this": "embedding_learning_rate q_galore_config",
    "the adapter starts as plain LoRA does": "*.loftq_config",
    "ftcli chooses the types of the weights itself": "*.load_in_fp8 *.float32_mixed_precision",
    "ftcli runs no callbacks or metrics of the script's": "callbacks compute_metrics",
    "one length limit holds for the prompt and the answer together": "max_prompt_length max_completion_length",
}


def convert(c: Conversion, flags: InitFlags, devices: int | None) -> None:
    """Fills in the config and the recipe. The `flags` may give the model, and choose one of several trainers."""
    script = Script(c.path)
    if "unsloth" not in script.packages:
        raise InputError(f"{c.path} does not import unsloth.\n  Give a script of Unsloth's, or another tool's config.")
    call = _trainer_call(c, script, flags.trainer)
    trainer = _TRAINERS[call.name]
    before_training = _before_training(script, call)
    c.devices = devices or 1
    c.set("trainer.type", trainer)
    _arguments(c, call)
    _model(c, call, trainer, flags.base_model)
    unsloth_data.convert(c, script, call, before_training, trainer)
    _require_no_changes(c, call, before_training)
    shared.convert_length(c, "per_device_train_batch_size", "num_train_epochs", 8, 3)
    _method(c, call, trainer)
    shared.convert_optimizer(c, "optim", "lr_scheduler_type", "linear", 5e-5)
    _precision(c)
    shared.convert_intervals(c)
    shared.convert_engine(c)
    c.settle_by_tables(_NOT_NEEDED, _DIFFERENCES)
    shared.convert_the_rest(c)


def _trainer_call(c: Conversion, script: Script, wanted: str | None) -> Call:
    """Returns the call that makes the trainer."""
    calls = [call for call in script.calls if re.fullmatch(r"(?!Patch)\w*Trainer", call.name) and not call.is_change]
    if not calls:
        raise InputError(
            f"{c.path} does not train: it makes no trainer.\n  Give one that calls SFTTrainer or the like."
        )
    chosen = [call for call in calls if wanted in (None, _TRAINERS.get(call.name))]
    made = listing([f"{call.name} ({call.place})" for call in calls])
    if not chosen:
        raise InputError(f"--trainer: {c.path} has no trainer for {wanted}, only {made}.\n  Leave the flag out.")
    if len(chosen) > 1:
        cause = f"{c.path}: ftcli has no recipe for several runs, and the script makes {made}."
        raise InputError(f"{cause}\n  Choose one with --trainer, or remove the others.")
    (call,) = chosen
    if call.name not in _TRAINERS:
        fix = f"ftcli converts {', '.join(_TRAINERS)}."
        c.refuse(call.place, _OTHER_TRAINERS.get(call.name, f"conversion for {call.name}"), fix)
    unsloth_data.require_certain(c, call)
    if call is not calls[0]:
        c.warn(call.name, f"the script trains the model before this, with {calls[0].name}; the recipe does not")
    return call


def _before_training(script: Script, trainer: Call) -> list[Call]:
    """Returns the script's calls up to the one that starts this trainer."""
    start = script.calls.index(trainer)
    for index, call in enumerate(script.calls):
        is_of_a_trainer = call.receiver is trainer or getattr(call.receiver, "name", "") == "train_on_responses_only"
        if index > start and (call.name == "unsloth_train" or (call.name == "train" and is_of_a_trainer)):
            return script.calls[:index]
    return script.calls


def _arguments(c: Conversion, trainer: Call) -> None:
    """Puts the keywords of the trainer and of its arguments into the config. The trainer's prevail."""
    arguments = trainer.keywords.get("args")
    if arguments is not None and not isinstance(arguments, Call):
        c.refuse(getattr(arguments, "place", trainer.place), "way to run the code that makes args", "Write them out.")
    if arguments:
        if not arguments.name.endswith(("Config", "TrainingArguments")):
            c.refuse(arguments.place, f"way to run {arguments.name} for the arguments", "Write them out.")
        c.config |= settings_of(c, arguments, "output_dir")
    c.config |= {key: value for key, value in settings_of(c, trainer, "model").items() if key not in _OBJECTS}
    c.defaults["save_steps"] = 500
    if arguments is None or arguments.name != "TrainingArguments":
        c.defaults |= _DEFAULTS
        if "warmup_ratio" not in c.config and "warmup_steps" not in c.config:
            c.defaults["warmup_ratio"] = 0.1


def _model(c: Conversion, trainer_call: Call, trainer: str, given: str | None) -> None:
    """Converts the base model, or one that is `given` in its place, with the length limit and the adapter."""
    model = trainer_call.keywords.get("model", next(iter(trainer_call.arguments), None))
    if isinstance(model, Call) and model.name == "get_peft_model" and _is_unsloths(model):
        c.config[model.name] = settings_of(c, model, "model", "r") | {"class": model.receiver.name.rpartition(".")[2]}
        del c.config[model.name]["model"]
        model = model.keywords.get("model", next(iter(model.arguments), None))
    if not (isinstance(model, Call) and model.name == "from_pretrained" and _is_unsloths(model)):
        fix = "Pass the trainer what from_pretrained or get_peft_model returns, outside any condition."
        c.refuse(getattr(model, "place", trainer_call.place), "way to run the code that makes the model", fix)
    c.config[model.name] = settings_of(c, model, "model_name", "max_seq_length", "dtype", "load_in_4bit")
    if given:
        c.config[model.name]["model_name"] = given
    loading = c.under(model.name)
    for call in (loading, c.under("get_peft_model")):
        call.refuse_any({"qat_scheme": "quantisation-aware training", "finetune_audio_layers": "training on audio"})
    loading.refuse_any({"num_labels": shared.NO_HEAD_CONVERSION.format("classify")})
    loading.refuse_any({"rope_scaling": "setting that rescales RoPE"})
    _base_model(loading)
    _length_limit(c, trainer)
    if loading.get("full_finetuning"):
        loading.set("adapter.type", None, "full_finetuning")
        c.not_needed("Unsloth adds no adapter in full fine-tuning", "get_peft_model")
    elif c.get("get_peft_model"):
        _adapter(c.under("get_peft_model"), trainer)
    else:
        fix = "Add one of them. To go on from a saved adapter, then set adapter.path in the recipe."
        c.refuse(model.place, "way to tell what trains, without get_peft_model or full_finetuning", fix)


def _is_unsloths(call: Call) -> bool:
    return isinstance(call.receiver, Imported) and bool(re.search(r"\bFast\w*Model$", call.receiver.name))


def _base_model(loading: Conversion) -> None:
    """Converts the model's name and its quantisation. Unsloth loads in 4 bits unless it is told not to."""
    if not loading.get("model_name"):
        loading.refuse("model_name", "default model", "Name one.")
    shared.convert_base_model(loading, "model_name", "revision")
    name = loading.recipe["base_model.name"]
    quantization = None
    if not (loading.get("full_finetuning") or loading.get("load_in_16bit") or name.lower().endswith("-bf16")):
        if loading.get("load_in_8bit"):
            quantization = "int8"
        elif loading.get("load_in_4bit", True):
            quantization = "nf4"
    loading.set("base_model.quantization", quantization, "load_in_4bit", "load_in_8bit", "load_in_16bit")
    whole = re.fullmatch(r"(unsloth/.+?)(-unsloth)?-bnb-4bit", name)
    if whole and quantization != "nf4":
        loading.set("base_model.name", whole[1])
        loading.warn("model_name", f"without 4 bits Unsloth loads the unquantised model, taken to be {whole[1]}")
    elif quantization == "nf4" and not whole:
        loading.warn("load_in_4bit", "ftcli quantises the model itself, where Unsloth may load its own 4-bit copy")


def _length_limit(c: Conversion, trainer: str) -> None:
    """Converts the length limit. For sft, Unsloth puts max_seq_length in the place of max_length."""
    keys = ("max_seq_length", "from_pretrained.max_seq_length")
    length = c.get(keys[1], 2048)
    length = min(length, c.get(keys[0], length))
    if trainer in ("dpo", "kto"):
        length = min(length, c.get("max_length", 1024))
    elif c.get("max_length", length) != length:
        c.warn("max_length", f"Unsloth cuts rows at max_seq_length instead, so the limit is {length}")
    c.set("preprocessing.global_max_sequence_length", length, "max_length", *keys)


def _adapter(lora: Conversion, trainer: str) -> None:
    """Converts LoRA's settings."""
    lora.set("adapter.type", "lora", "class")
    lora.copy("adapter.r", "r", 16)
    lora.copy("adapter.alpha", "lora_alpha", 16)
    if trainer == "sft":
        lora.copy_if_on("adapter.dropout", "lora_dropout")
    lora.not_needed(f"{trainer} trains without dropout", "lora_dropout")
    lora.copy_if_on("adapter.rslora", "use_rslora")
    lora.copy_if_on("adapter.dora", "use_dora")
    lora.only_as({"bias": "none", "finetune_language_layers": True})
    lora.translate("adapter.type", "task_type", {"*CAUSAL_LM": None})
    if lora.get("init_lora_weights") is True:
        lora.not_needed("ftcli always trains this way", "init_lora_weights")
    lora.differs("the adapter starts as plain LoRA does", "init_lora_weights")
    targets = _targets(lora)
    whole = list(lora.get("modules_to_save", []))
    if targets and "embed_tokens" in targets:  # Unsloth trains that whole
        targets.remove("embed_tokens")
        whole.append("embed_tokens")
    lora.set("adapter.target_modules", targets)
    lora.set("adapter.modules_to_save", whole or None, "modules_to_save")
    _experts(lora, targets)


def _targets(lora: Conversion) -> list[str] | None:
    """Returns the layers to adapt, or None for all the linear ones."""
    switches = {"finetune_attention_modules": _ATTENTION, "finetune_mlp_modules": _MLP}
    lora.set("adapter.target_modules", None, *switches)
    default = _ATTENTION + _MLP if lora.get("class") == "FastLanguageModel" else None
    shared.convert_targets(lora, "target_modules", default)
    targets = lora.recipe.get("adapter.target_modules")
    for switch, layers in switches.items():
        if not lora.get(switch, True):
            targets = [name for name in targets or _ATTENTION + _MLP if name not in layers]
            lora.warn(switch, f"these layers are assumed to be {', '.join(layers)}, as Llama names them")
    return targets and list(targets)


def _experts(lora: Conversion, targets: list[str] | None) -> None:
    """Adapts the experts of a mixture, as Unsloth does whenever it adapts the MLPs."""
    if lora.get("target_parameters"):
        lora.set("adapter.experts", True, "target_parameters")
    elif targets is None or set(targets) & set(_MLP):
        from ftcli.model.structure import expert_count

        config = open_config(lora.recipe["base_model.name"])
        if config is None:
            lora.warn("target_modules", "the model cannot be opened. If it has experts, set adapter.experts: true")
        elif expert_count(config):
            lora.set("adapter.experts", True)


def _require_no_changes(c: Conversion, trainer: Call, calls: list[Call]) -> None:
    """Refuses a statement that may change the trainer, or something that it is made from, before it trains."""
    helpers = ("train_on_responses_only", "get_chat_template")
    used = {*_parts(trainer), *(call for call in calls if call.name in helpers)}
    for call in calls:
        if call.is_change and call.receiver in used and not any(fnmatchcase(call.name, p) for p in _HARMLESS.split()):
            fix = "Remove that statement to convert the rest."
            c.refuse(call.place, f"way to run {call.name}, which may change what is trained", fix)


def _parts(call: Call) -> Iterator[Call]:
    """Yields a call, and each call whose result it is made from."""
    seen = {call}
    waiting = [call]
    while waiting:
        call = waiting.pop()
        yield call
        inputs = (call.receiver, *call.arguments, *call.keywords.values())
        new = {value for value in inputs if isinstance(value, Call)} - seen
        seen |= new
        waiting += new


def _method(c: Conversion, call: Call, trainer: str) -> None:
    """Converts the keys that only this trainer has."""
    if call.name == "ORPOTrainer":
        c.set("trainer.loss", "orpo")
        c.copy("trainer.beta", "beta", 0.1)
        return
    if trainer == "grpo":
        c.defaults |= {"beta": 0.001, "loss_type": "bnpo"}
        c.refuse_any({"rollout_func": "way to run the script's rollout function", "delta": "two-sided clipping"})
        c.differs("samples are drawn as trainer.sampling says", "vllm_sampling_params")
        c.config["reward_funcs"] = _reward_names(c, call)
    trl.convert_method(c, trainer)


def _reward_names(c: Conversion, call: Call) -> list[str]:
    """Returns the reward functions as module.function. Importing the script would train, so its own have to move."""
    functions: Any = call.keywords.get("reward_funcs", [])
    module = re.sub(r"\W+", "_", c.path.stem) + "_rewards"
    names = []
    for function in functions if isinstance(functions, list) else [functions]:
        if isinstance(function, Imported):
            names.append(function.name.removeprefix("trl.rewards."))
        elif isinstance(function, Function) and function.name != "lambda":
            names.append(f"{module}.{function.name}")
            c.warn("reward_funcs", f"copy the script's reward functions, and what they use, to {module}.py")
        else:
            c.refuse("reward_funcs", "reward that is not a plain function with a name", "Define each with def.")
    return names


def _precision(c: Conversion) -> None:
    """Converts the precision. Unless a switch is plainly on, Unsloth goes by the model's type, and then by the GPU."""
    for key in ("from_pretrained.dtype", "from_pretrained.torch_dtype"):
        c.translate("trainer.precision", key, _PRECISIONS)
    for name in ("fp16", "bf16"):
        if c.config.get(name) is True:
            c.set("trainer.precision", name, name)
    c.not_needed("ftcli chooses the precision by the GPU too", "fp16", "bf16", "tf32")
    c.copy_if_on("engine.compile", "torch_compile")
