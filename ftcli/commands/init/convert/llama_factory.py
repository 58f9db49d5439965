"""Converts a config of LLaMA-Factory's, with the defaults of 0.9.5. Its data sets are in dataset_info.json."""

import json
from pathlib import Path
from typing import Any

from ftcli.commands.init.convert import sources
from ftcli.commands.init.convert import trainer_arguments as shared
from ftcli.commands.init.convert.ledger import Conversion, Packing, literal, names_in
from ftcli.data.formats.detect import as_template
from ftcli.errors import InputError, first_line

_OTHER_METHODS = {
    "use_dft_loss": "DFT loss",
    "use_asft_loss": "ASFT loss",
    "use_eaft_loss": "EAFT loss",
    "mixture_of_depths": "mixture of depths",
    "use_llama_pro": "LLaMA Pro",
}
_TRAINERS = {"sft": "sft", "pt": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward"}
_DPO_LOSSES = ("sigmoid", "hinge", "ipo", "orpo", "simpo")
_NOT_NEEDED = {
    "video and audio are not trained": "video_* audio_sampling_rate use_audio_in_video",
    "ftcli finds the classes from the model's files": "use_fast_tokenizer",
    "trained weights are fp32, and the rest are in trainer.precision": "pure_bf16 upcast_* infer_dtype",
    "that is for generating": "infer_backend vllm_* sglang_* do_sample temperature top_p top_k max_new_tokens",
    "only freeze tuning reads that": "freeze_trainable_* freeze_extra_modules",
    "ftcli sizes its buffers itself": "buffer_size",
}
_DIFFERENCES = {
    "the embeddings grow only to make room for new tokens": "resize_vocab",
    "the model's processor sets the smallest size": "image_min_pixels",
}
_USUAL = {"mix_strategy": "concat", "ignore_pad_token_for_loss": True, "init_special_tokens": "noise_init"}
_ENTRY_KEYS = (  # those of an entry in dataset_info.json that are converted
    "hf_hub_url file_name subset split formatting ranking num_samples columns.prompt columns.query columns.response "
    "columns.history columns.messages columns.system columns.tools columns.images columns.chosen columns.rejected "
    "columns.kto_tag"
)
_ROLE_TAGS = {
    "system": "system_tag",
    "user": "user_tag",
    "assistant": "assistant_tag",
    "tool_call": "function_tag",
    "tool": "observation_tag",
}


def convert(c: Conversion) -> None:
    """Fills in the recipe, or raises if the config is for a method that ftcli does not have."""
    if not c.get("do_train"):
        raise InputError(f"{c.path} does not train: it has no do_train.\n  See ftcli export, generate and evaluate.")
    c.refuse_any(_OTHER_METHODS)
    stage = c.choice("stage", _TRAINERS, "trainer", "sft")
    c.set("trainer.type", _TRAINERS[stage], "stage")
    _model(c)
    _data(c, stage)
    _images(c)
    shared.convert_length(c, "per_device_train_batch_size", "num_train_epochs", 8, 3)
    convert_method(c, stage)
    _packing(c, stage)
    c.copy_if_on("trainer.router_balancing", "moe_aux_loss_coef")
    shared.convert_optimizer(c, "optim", "lr_scheduler_type", "linear", 5e-5)
    c.set_if_on("optimizer.type", "muon", "use_muon")
    shared.convert_precision(c)
    shared.convert_intervals(c)
    shared.convert_engine(c)
    sources.convert_streaming(c, "streaming")
    c.only_as(_USUAL)
    c.settle_by_tables(_NOT_NEEDED, _DIFFERENCES)
    shared.convert_the_rest(c)


def _model(c: Conversion) -> None:
    """Converts the base model, its quantisation and the adapter."""
    shared.convert_base_model(c, "model_name_or_path", "model_revision")
    convert_quantization(c, "quantization_method")
    kind = c.choice("finetuning_type", ("lora", "full"), "tuning", "lora")
    if kind == "full":
        c.set("adapter.type", None, "finetuning_type")
        c.not_needed("there is no adapter", "lora_* additional_target create_new_adapter")
        return
    c.set("adapter.type", "lora", "finetuning_type")
    if c.recipe["trainer.type"] == "sft":
        c.copy_if_on("adapter.dropout", "lora_dropout")
    c.not_needed("this trainer runs without dropout", "lora_dropout")
    c.copy("adapter.lora_plus", "loraplus_lr_ratio")
    folders = c.get("adapter_name_or_path")
    if folders:
        if "," in folders or c.get("create_new_adapter"):
            c.refuse("adapter_name_or_path", "stacking of adapters; export the first, and use that as the base model")
        c.copy_path("adapter.path", "adapter_name_or_path")
        c.not_needed("the saved adapter's settings are used", "lora_* additional_target use_dora use_rslora")
        return
    c.not_needed("the adapter is new", "create_new_adapter")
    c.copy("adapter.r", "lora_rank", 8)
    c.copy("adapter.alpha", "lora_alpha", 2 * c.recipe["adapter.r"])
    shared.convert_targets(c, "lora_target")
    modules = c.get("additional_target")
    c.set("adapter.modules_to_save", modules and names_in(modules), "additional_target")
    c.copy_if_on("adapter.dora", "use_dora")
    c.copy_if_on("adapter.rslora", "use_rslora")


def convert_quantization(c: Conversion, method: str) -> None:
    """Converts the keys of quantisation. `method` is the key that names the library."""
    if str(c.get(method)).lower() in ("awq", "gptq", "aqlm"):
        c.refuse(method, f"training on {c.get(method).upper()} weights", "Use the unquantised model, with bnb.")
    c.translate("base_model.quantization", "quantization_bit", {4: "nf4", 8: "int8"})
    c.translate("base_model.quantization", method, {"bnb": None, "bitsandbytes": None, "auto": None})
    c.translate("base_model.quantization", "quantization_type", {"nf4": None})
    c.translate("base_model.quantization", "double_quantization", {"True": None})
    c.not_needed("the engine places the weights", "quantization_device_map")


def _packing(c: Conversion, stage: str) -> None:
    """Records how LLaMA-Factory packs rows, from which the batch size is worked out later."""
    key = "neat_packing" if c.get("neat_packing") else "packing"
    if stage in ("sft", "pt") and c.get(key, stage == "pt"):
        c.packing = Packing(key, splits_rows=stage == "pt")
        c.set("trainer.batch_size", None, "packing", "neat_packing")
        if key == "packing":
            c.warn(key, "in ftcli, packed rows never attend to each other, but in LLaMA-Factory they do")
    elif stage == "pt":
        c.set("preprocessing.split_documents", False, "packing")
    c.not_needed("LLaMA-Factory does not pack these rows either", "packing neat_packing")


def _data(c: Conversion, stage: str) -> None:
    """Converts the data sets and the keys that turn their rows into tokens."""
    names = names_in(c.get("dataset")) if c.get("dataset") else []
    train = [_given_source(c, names, stage)] if c.data else [_source(c, name, stage) for name in names]
    c.set("data.train", train or None, "dataset", "dataset_dir", "max_samples")
    if c.get("eval_dataset"):
        evaluated = [_source(c, name, stage, is_train=False) for name in names_in(c.get("eval_dataset"))]
        c.set("data.eval", evaluated, "eval_dataset")
    c.copy_if_on("data.eval", "val_size")
    c.set_if_on("data.shuffle", False, "disable_shuffling")
    c.copy("preprocessing.global_max_sequence_length", "cutoff_len", 2048)
    if c.get("tokenized_path") and Path(c.place(c.get("tokenized_path"))).exists():
        c.refuse("tokenized_path", "reader for stored tokens, which LLaMA-Factory trains on in place of dataset")
    c.not_needed("ftcli caches the tokens itself", "tokenized_path")
    added = c.get("add_special_tokens")
    if added:
        c.set("preprocessing.new_special_tokens", names_in(added), "add_special_tokens", "resize_vocab")
    if stage == "pt":
        unused = "template enable_thinking default_system train_on_prompt mask_history"
        c.not_needed("raw text has no chat template, and is all trained", unused)
    else:
        _chat_template(c, train)


def _chat_template(c: Conversion, train: list[dict[str, Any]]) -> None:
    """Converts the chat template, which tokens are trained, and the default system message of the `train` sources."""
    c.warn("cutoff_len", "a longer row loses its end, where LLaMA-Factory shortens both prompt and answer")
    name = c.get("template")
    c.set("preprocessing.chat_template", {"chatml": "chatml_tools", "empty": "none"}.get(name), "template")
    if name not in (None, "chatml", "empty"):
        c.warn(
            "template", f"the tokenizer's chat template is used instead of {name}; `ftcli preprocess` shows the text"
        )
    c.set("preprocessing.chat_template_args", None, "enable_thinking")
    if c.get("enable_thinking") is False:
        c.set("preprocessing.chat_template_args", {"enable_thinking": False})
    c.set_if_on("preprocessing.train_on", "last_answer", "mask_history")
    c.set_if_on("preprocessing.train_on", "everything", "train_on_prompt")  # wins if both are on
    system = c.get("default_system")
    if system:
        if any(source.get("system") for source in train):
            c.refuse("default_system", "default for a blank in a system column", "Fill the column in, and remove this.")
        c.set("data.system", literal(system), "default_system")


def _images(c: Conversion) -> None:
    """Converts the size of images, and which parts of the vision encoder train."""
    frozen = "freeze_vision_tower", "freeze_multi_modal_projector"
    if not any(source.get("images") for source in c.recipe.get("data.train", ())):
        c.not_needed("the data has no images", "image_* media_dir crop_to_patches", *frozen)
        return
    c.only_as({"media_dir": c.get("dataset_dir", "data")})
    c.copy("preprocessing.max_image_pixels", "image_max_pixels")
    shared.convert_train_vision(c, *frozen)


def _entry(c: Conversion, name: str) -> tuple[Path, dict[str, Any]]:
    """Returns dataset_info.json's path, and its entry for a data set."""
    index = Path(c.place(f"{c.get('dataset_dir', 'data')}/dataset_info.json"))
    try:
        return index, json.loads(index.read_bytes())[name]
    except (OSError, ValueError, KeyError, RecursionError) as error:
        cause = f"cannot be read ({first_line(error)})"
        if isinstance(error, KeyError):
            cause = f"has no {name}"
        fix = "Run this where LLaMA-Factory is run, or give the data: ftcli init DATA --from CONFIG."
        raise InputError(f"{c.path}: dataset: {index} {cause}.\n  {fix}") from error


def _given_source(c: Conversion, names: list[str], stage: str) -> dict[str, Any]:
    """Returns the command line's data, read as the first data set's entry says if there is an entry that fits it."""
    source = sources.locate(c, {})[0]
    try:
        entry = _entry(c, next(iter(names), ""))[1]
    except InputError:
        entry = None
    if entry is not None and sources.fits(c, source | _column_keys(entry, stage)):
        return _source(c, names[0], stage)
    c.warn(
        "dataset", "dataset_info.json has no entry that fits the given data, so ftcli finds its columns by their names"
    )
    return source | sources.first_rows(source, c.get("max_samples"))


def _source(c: Conversion, name: str, stage: str, is_train: bool = True) -> dict[str, Any]:
    """Converts the data set of this name in dataset_info.json to a source of the recipe."""
    index, entry = _entry(c, name)
    listed = c.include(index, name, entry)
    if entry.get("columns", {}).keys() & {"videos", "audios"}:
        c.refuse("dataset", f"training on video or audio, which {name} has")
    if "images" in entry.get("columns", {}) and stage == "rm":
        c.refuse("dataset", f"reward model for images, which {name} has")
    if "hf_hub_url" in entry:
        place = {"path": entry["hf_hub_url"], "name": entry.get("subset"), "split": entry.get("split") or None}
        if not (place["split"] or is_train):  # LLaMA-Factory evaluates on the train split too
            place["split"] = "train"
    elif "file_name" in entry and not entry.keys() & {"ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"}:
        place = {"path": str(index.parent / entry["file_name"]), "split": entry.get("split")}
    else:
        c.refuse("dataset", f"reader for {name}, which is neither a file nor on the Hugging Face Hub")
    source = sources.locate(listed, place, is_train)[0] | _column_keys(entry, stage)
    source |= _chat_keys(listed, stage)
    count = entry.get("num_samples")
    if count:
        source |= sources.resampled(listed, "num_samples", source, min(count, c.get("max_samples", count)))
    else:
        source |= sources.first_rows(source, c.get("max_samples"))
    sources.require_no_other_columns(listed, source)
    listed.converted_to_data(_ENTRY_KEYS, is_train=is_train)
    listed.not_needed("ftcli reads the Hugging Face Hub", "ms_hub_url", "om_hub_url")
    listed.not_needed("the token cache is rebuilt when the file changes", "file_sha1")
    listed.close()
    return source


def _chat_keys(listed: Conversion, stage: str) -> dict[str, Any]:
    """Converts the tags of an entry in dataset_info.json, which say how its messages are written."""
    formatting = listed.nullable("formatting", "alpaca")
    if formatting == "alpaca":
        listed.not_needed("Alpaca rows have no messages", "tags")
        return {}
    if formatting not in ("sharegpt", "openai") or stage == "pt":
        listed.refuse("formatting", f"reader for {formatting} in this stage", "Write alpaca.")
    tags = listed.under("tags")
    sources.require_usual_fields(tags, "role_tag", "content_tag")
    tags.converted_to_data(*_ROLE_TAGS.values())
    names = {role: [tags.get(tag)] for role, tag in _ROLE_TAGS.items() if tags.get(tag)}
    return {"roles": sources.unusual_roles(names)}


def _column_keys(entry: dict[str, Any], stage: str) -> dict[str, Any]:
    """Returns the recipe's keys for the entry's columns. An entry that lists any has an input only if it says so."""
    columns = {"prompt": "instruction", "response": "output", "messages": "conversations"}
    columns |= entry.get("columns", {"query": "input"})
    templates = {name: as_template(column) for name, column in columns.items()}
    if stage == "pt":
        return {"text": templates["prompt"]}
    keys = {"system": templates.get("system"), "tools": columns.get("tools"), "images": columns.get("images")}
    if entry.get("formatting", "alpaca") != "alpaca":
        keys["messages"] = columns["messages"]
    else:
        keys |= {"history": columns.get("history"), "prompt": templates["prompt"]}
        if templates.get("query"):
            keys |= {"prompt": f"{templates['prompt']}\n{templates['query']}", "fallback_prompt": templates["prompt"]}
        if stage in ("sft", "kto"):
            keys["completion"] = templates["response"]
    if stage in ("dpo", "rm"):
        keys |= {"chosen": templates.get("chosen"), "rejected": templates.get("rejected")}
    if stage == "kto":
        keys["label"] = columns.get("kto_tag")
    return keys


def convert_method(c: Conversion, stage: str) -> None:
    """Converts the keys of dpo and kto. Those of other stages are not needed."""
    if stage in ("dpo", "kto"):
        c.copy("trainer.beta", "pref_beta")
        c.copy_path("trainer.reference", "ref_model")
    else:
        c.not_needed("that is for another stage", "pref_* ref_model* ld_alpha")
    if stage == "kto":
        c.copy("trainer.good_weight", "kto_chosen_weight")
        c.copy("trainer.bad_weight", "kto_rejected_weight")
    if stage == "dpo":
        c.set("trainer.loss", c.choice("pref_loss", _DPO_LOSSES, "loss", "sigmoid"), "pref_loss")
        c.copy_if_on("trainer.sft_weight", "pref_ftx")
        c.copy_if_on("trainer.label_smoothing", "dpo_label_smoothing")
        c.copy("trainer.target_margin", "simpo_gamma")
    unused = "pref_beta pref_loss dpo_label_smoothing simpo_gamma kto_*_weight ppo_* reward_model*"
    c.not_needed("that is for another stage", unused)
