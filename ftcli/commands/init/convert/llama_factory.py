"""A config of LLaMA-Factory's, with the defaults of LLaMA-Factory 0.9.5. Its data sets are in dataset_info.json."""

import json
from pathlib import Path
from typing import Any

from ftcli.commands.init.convert import trainer_arguments as shared
from ftcli.commands.init.convert.ledger import Conversion, Fate, literal, names_in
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
    "video is not trained": "video_*",
    "trained weights are fp32, and the rest are in trainer.precision": "pure_bf16 upcast_* infer_dtype",
}


def convert(c: Conversion) -> None:
    """Fills in the recipe, or raises if the config is for a method that ftcli does not have."""
    if not c.get("do_train"):
        raise InputError(f"{c.path} does not train: it has no do_train.\n  See ftcli export, generate and evaluate.")
    c.refuse_any(_OTHER_METHODS)
    if (stage := c.get("stage", "sft")) not in _TRAINERS:
        c.refuse("stage", f"{stage} trainer")
    c.set("trainer.type", _TRAINERS[stage], "stage")
    _model(c)
    _data(c, stage)
    _images(c)
    shared.convert_length(c, "per_device_train_batch_size", "num_train_epochs", 8, 3)
    convert_method(c, stage)
    shared.convert_optimizer(c, "optim", "lr_scheduler_type", "linear", 5e-5)
    c.set("optimizer.type", "muon" if c.get("use_muon") else None, "use_muon")
    shared.convert_precision(c)
    shared.convert_intervals(c)
    shared.convert_engine(c)
    c.not_needed(_NOT_NEEDED)
    shared.convert_the_rest(c)


def _model(c: Conversion) -> None:
    c.set("base_model.name", c.place(c.get("model_name_or_path")), "model_name_or_path")
    c.copy("base_model.revision", "model_revision")
    c.set("base_model.trust_remote_code", c.get("trust_remote_code") or None, "trust_remote_code")
    c.translate("base_model.quantization", "quantization_bit", {4: "nf4", 8: "int8"})
    c.translate("base_model.quantization", "quantization_method", {"bnb": None, "bitsandbytes": None})
    if (kind := c.get("finetuning_type", "lora")) not in ("lora", "full"):
        c.refuse("finetuning_type", f"{kind} tuning")
    c.set("adapter.type", "lora" if kind == "lora" else None, "finetuning_type")
    if kind == "full":
        c.not_needed({"there is no adapter": "lora_*"})
        return
    if c.recipe["trainer.type"] == "sft":
        c.set("adapter.dropout", c.get("lora_dropout") or None, "lora_dropout")
    c.settle(Fate.NOT_NEEDED, "this trainer runs without dropout", "lora_dropout")
    c.copy("adapter.lora_plus", "loraplus_lr_ratio")
    if folders := c.get("adapter_name_or_path"):
        if "," in folders or c.get("create_new_adapter"):
            c.refuse("adapter_name_or_path", "stacking of adapters; export the first, and use that as the base model")
        c.set("adapter.path", c.place(folders), "adapter_name_or_path")
        c.not_needed({"the saved adapter brings its own": "lora_rank lora_alpha lora_target additional_target"})
        return
    c.copy("adapter.r", "lora_rank", 8)
    c.copy("adapter.alpha", "lora_alpha", 2 * c.recipe["adapter.r"])
    shared.convert_targets(c, "lora_target")
    c.set(
        "adapter.modules_to_save",
        c.get("additional_target") and names_in(c.get("additional_target")),
        "additional_target",
    )
    c.set("adapter.dora", c.get("use_dora") or None, "use_dora")
    c.set("adapter.rslora", c.get("use_rslora") or None, "use_rslora")


def _data(c: Conversion, stage: str) -> None:
    for ours, theirs in (("data.train", "dataset"), ("data.eval", "eval_dataset")):
        if c.get(theirs):
            sources = [_source(c, name, stage) | {"limit": c.get("max_samples")} for name in names_in(c.get(theirs))]
            c.set(ours, sources, theirs, "dataset_dir", "max_samples")
    if c.get("max_samples"):
        c.notes.append("limit samples from the whole of a source, where max_samples takes its first rows")
    c.set("data.eval", c.get("val_size") or None, "val_size")
    c.set("data.shuffle", False if c.get("disable_shuffling") else None, "disable_shuffling")
    c.copy("preprocessing.global_max_sequence_length", "cutoff_len", 2048)
    if added := c.get("add_special_tokens"):
        c.set("preprocessing.new_special_tokens", names_in(added), "add_special_tokens", "resize_vocab")
    if stage == "pt":
        c.not_needed({"raw text has no chat template": "template"})
        return
    c.notes.append("A row over the length limit loses its end, where LLaMA-Factory shortens both prompt and answer")
    name = c.get("template")
    c.set("preprocessing.chat_template", {"chatml": "chatml_tools", "empty": "none"}.get(name), "template")
    if name not in (None, "chatml", "empty"):
        c.notes.append(f"The tokenizer's chat template stands for {name}; its default system message may differ")
    if c.get("enable_thinking") is False:
        c.set("preprocessing.chat_template_args", {"enable_thinking": False}, "enable_thinking")
    trained = "everything" if c.get("train_on_prompt") else "last_answer" if c.get("mask_history") else None
    c.set("preprocessing.train_on", trained, "train_on_prompt", "mask_history")
    if system := c.get("default_system"):
        c.set("data.system", literal(system), "default_system")


def _images(c: Conversion) -> None:
    frozen = "freeze_vision_tower", "freeze_multi_modal_projector"
    if not any(source.get("images") for source in c.recipe.get("data.train", ())):
        c.not_needed({"the data has no images": f"image_* {' '.join(frozen)}"})
        return
    c.copy("preprocessing.max_image_pixels", "image_max_pixels")
    is_tower_frozen, is_projector_frozen = (c.get(key, True) for key in frozen)
    c.set(
        "trainer.train_vision",
        "tower" if not is_tower_frozen else None if is_projector_frozen else "projector",
        *frozen,
    )
    if is_projector_frozen and not is_tower_frozen:
        c.notes.append("The projector trains together with the vision tower")


def _source(c: Conversion, name: str, stage: str) -> dict[str, Any]:
    index = Path(c.place(f"{c.get('dataset_dir', 'data')}/dataset_info.json"))
    try:
        entry = json.loads(index.read_bytes())[name]
    except (OSError, ValueError, KeyError) as error:
        cause = f"has no {name}" if isinstance(error, KeyError) else f"cannot be read ({first_line(error)})"
        fix = "Run this where LLaMA-Factory is run, or give the data: ftcli init DATA --from CONFIG."
        raise InputError(f"{c.path}: dataset: {index} {cause}.\n  {fix}") from error
    columns = entry.get("columns", {})
    if columns.keys() & {"videos", "audios"}:
        c.refuse("dataset", f"training on video or audio, which {name} has")
    if "images" in columns and stage == "rm":
        c.refuse("dataset", f"reward model for images, which {name} has")
    if "hf_hub_url" in entry:
        source = {"path": entry["hf_hub_url"], "config": entry.get("subset"), "split": entry.get("split")}
    elif "file_name" in entry:
        source = {"path": str(index.parent / entry["file_name"])}
    else:
        c.refuse("dataset", f"reader for {name}, which is neither a file nor on the Hugging Face Hub")
    if left := sorted(entry.keys() & {"folder", "num_samples"} | columns.keys() & {"history"}):
        c.notes.append(f"Of {name} in dataset_info.json, {' and '.join(left)} is not carried over")
    return source | _columns(columns, entry.get("formatting", "alpaca"), stage)


def _columns(columns: dict[str, str], formatting: str, stage: str) -> dict[str, Any]:
    def template(name: str, default: str | None = None) -> str | None:
        return (column := columns.get(name, default)) and f"{{{column}}}"

    instruction = template("prompt", "instruction")
    if stage == "pt":
        return {"text": instruction}
    keys: dict[str, Any] = {"system": template("system"), "tools": columns.get("tools")}
    keys["images"] = columns.get("images")
    if formatting == "alpaca":
        material = template("query", "input")
        keys |= (
            {"prompt": f"{instruction}\n{material}", "fallback_prompt": instruction}
            if material
            else {"prompt": instruction}
        )
        keys |= {"completion": template("response", "output")} if stage in ("sft", "kto") else {}
    else:
        keys["messages"] = columns.get("messages", "conversations")
    if stage in ("dpo", "rm"):
        keys |= {"chosen": template("chosen"), "rejected": template("rejected")}
    return keys | ({"label": columns.get("kto_tag")} if stage == "kto" else {})


def convert_method(c: Conversion, stage: str) -> None:
    """The keys of dpo and kto."""
    if stage in ("dpo", "kto"):
        c.copy("trainer.beta", "pref_beta")
        c.set("trainer.reference", c.get("ref_model") and c.place(c.get("ref_model")), "ref_model")
    if stage == "kto":
        c.copy("trainer.good_weight", "kto_chosen_weight")
        c.copy("trainer.bad_weight", "kto_rejected_weight")
    if stage != "dpo":
        return
    if (loss := c.get("pref_loss", "sigmoid")) not in _DPO_LOSSES:
        c.refuse("pref_loss", f"{loss} loss")
    c.set("trainer.loss", loss, "pref_loss")
    c.set("trainer.sft_weight", c.get("pref_ftx") or None, "pref_ftx")
    c.set("trainer.label_smoothing", c.get("dpo_label_smoothing") or None, "dpo_label_smoothing")
    c.copy("trainer.target_margin", "simpo_gamma")
