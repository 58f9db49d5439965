"""Converts a config of Ludwig's for a language model, with Ludwig's defaults. It names columns, but no data."""

from typing import Any

from ftcli.commands.init.convert import sources
from ftcli.commands.init.convert import trainer_arguments as shared
from ftcli.commands.init.convert.ledger import NULL, Conversion, format_to_template, literal
from ftcli.data.formats.detect import as_template
from ftcli.errors import InputError

_TASK_PROMPT = "SAMPLE INPUT: {__sample__}\n\nUSER: Complete the following task: {__task__}\n\nASSISTANT:\n"
_OPTIMIZERS = {"*adam*8bit": "adamw_8bit", "*adam": "adamw", "*adamw": "adamw", "sgd": "sgd", "adafactor": "adafactor"}
_NOT_NEEDED = {
    "ftcli starts its own processes": "backend",
    "`ftcli generate` has flags for that": "generation",
    "ftcli plans memory, and micro-batches never change the result": "trainer.eval_batch_size trainer.max_batch_size "
    "trainer.enable_gradient_checkpointing",
    "the quantised layers compute in trainer.precision": "quantization.*compute_dtype",
    "only the config's own version": "ludwig_version",
    "`ftcli export` merges an adapter": "adapter.postprocessor",
    "that only says how much is logged or cached": "trainer.enable_profiling trainer.evaluate_training_set",
}
_DIFFERENCES = {
    "the optimizer and its schedule run without this": "trainer.optimizer trainer.learning_rate_sc* "
    "trainer.gradient_clipping trainer.base_learning_rate trainer.increase_batch_size_* "
    "model_parameters.neftune_noise_alpha",
    "the adapter starts as plain LoRA does": "adapter.init_lora_weights adapter.eva_config adapter.loftq_config",
    "ftcli chooses the types of the weights itself": "quantization trainer.use_mixed_precision trainer.compile",
    "the trainer and evaluation sections say what is measured and saved, and when": "trainer.validation_* "
    "trainer.eval_steps trainer.early_stop trainer.steps_per_checkpoint trainer.checkpoints_per_epoch",
}


def convert(c: Conversion) -> None:
    """Fills in the recipe, or raises if the config is for a method that ftcli does not have."""
    if c.get("model_type") != "llm":
        c.refuse("model_type", "models but language models")
    kind = c.get("trainer.type", "none")
    if kind == "none":
        raise InputError(f"{c.path} does not train: it has no trainer.type.\n  Add trainer: {{type: finetune}}.")
    if kind not in ("finetune", "dpo", "orpo", "kto"):
        c.refuse("trainer.type", f"conversion for Ludwig's {kind} trainer")
    c.set("trainer.type", {"finetune": "sft", "orpo": "dpo"}.get(kind, kind), "trainer.type", "model_type")
    _model(c, kind)
    _columns(c, kind)
    _length(c.under("trainer"))
    _optimizer(c)
    if kind != "finetune":
        if kind == "orpo":
            c.set("trainer.loss", "orpo")
        c.translate("trainer.loss", "trainer.dpo_loss_type", {"sigmoid": "sigmoid", "ipo": "ipo"})
        beta = f"trainer.{kind}_beta"
        c.copy("trainer.beta", beta if c.get(beta) else "trainer.beta")
        c.copy("trainer.label_smoothing", "trainer.dpo_label_smoothing")
        c.copy("trainer.good_weight", "trainer.desirable_weight")
        c.copy("trainer.bad_weight", "trainer.undesirable_weight")
    c.only_as({"adapter.bias_type": "none"})
    c.settle_by_tables(_NOT_NEEDED, _DIFFERENCES)


def _model(c: Conversion, kind: str) -> None:
    """Converts the base model, its quantisation and the adapter."""
    shared.convert_base_model(c, "base_model")
    if c.get("quantization") is not None:
        c.translate("base_model.quantization", "quantization.bits", {4: "nf4", 8: "int8"}, 4)
        for key in ("quantization.quantization_type", "quantization.bnb_4bit_quant_type"):
            c.translate("base_model.quantization", key, {"nf4": None})
    if not c.get("adapter"):
        return
    c.choice("adapter.type", ["lora"], "adapter", c.get("adapter"))
    c.set("adapter.type", "lora", "adapter.type" if c.get("adapter.type") else "adapter")
    c.copy("adapter.r", "adapter.r", 8)
    c.copy("adapter.alpha", "adapter.alpha", 2 * c.recipe["adapter.r"])
    if kind == "finetune":
        c.copy("adapter.dropout", "adapter.dropout", 0.05)
    c.not_needed("this trainer runs without dropout", "adapter.dropout")
    shared.convert_targets(c, "adapter.target_modules", ["q_proj", "v_proj"])
    c.copy_if_on("adapter.rslora", "adapter.use_rslora")
    c.copy_if_on("adapter.dora", "adapter.use_dora")
    c.copy("adapter.lora_plus", "adapter.loraplus_lr_ratio")


def _columns(c: Conversion, kind: str) -> None:
    """Converts the input and output features and the prompt to column keys, and then any data that is given."""
    features = [*c.get("input_features", []), *c.get("output_features", [])]
    if len(features) != 2 or any(feature.get("type") not in ("text", "category") for feature in features):
        c.refuse("input_features", "features but one text in and one text out")
    question, answer = (str(as_template(feature.get("column") or feature["name"])) for feature in features)
    default_text = _TASK_PROMPT if c.get("prompt.task") else "{__sample__}"
    text = c.get("prompt.template", default_text)
    prompt = format_to_template(
        text, {"__sample__": question, "__task__": literal(c.get("prompt.task", ""))}, others_are_columns=True
    )
    c.set("data.prompt", prompt, "prompt.template", "prompt.task")
    c.under("input_features.0").set("data.prompt", None, "name", "type", "column")
    output = c.under("output_features.0")
    if kind in ("dpo", "orpo"):
        output.set("data.chosen", answer, "name", "type", "column")
        c.set("data.rejected", as_template(c.get("trainer.rejected_column", "rejected")), "trainer.rejected_column")
    else:
        output.set("data.completion", answer, "name", "type", "column")
    if kind == "kto":
        c.copy("data.label", "trainer.label_column")
    c.set("preprocessing.chat_template", "none")
    c.copy("preprocessing.global_max_sequence_length", "preprocessing.global_max_sequence_length")
    c.set("data.shuffle", None, "trainer.should_shuffle")
    if c.get("trainer.should_shuffle") is False:
        c.set("data.shuffle", False)
    if c.data:
        _rows(c)


def _rows(c: Conversion) -> None:
    """Converts Ludwig's sampling of the rows, and then its split."""
    source = sources.locate(c, {})[0]
    ratio = c.get("preprocessing.sample_ratio", 1)
    if c.get("preprocessing.sample_size"):
        source["limit"] = c.get("preprocessing.sample_size")
    elif ratio < 1:
        source["limit"] = max(1, round(ratio * sources.row_count(c, "preprocessing.sample_ratio", source)))
    c.set("data.train", [source], "preprocessing.sample_size", "preprocessing.sample_ratio")
    _split(c.under("preprocessing.split"), source)


def _split(split: Conversion, source: dict[str, Any]) -> None:
    """Converts how the rows are split. Ludwig's validation and test rows are held out together."""
    kind = split.get("type", "random")
    share = round(1 - split.get("probabilities", [0.7])[0], 6)
    keys = ("type", "column", "probabilities")
    if kind == "fixed" and "limit" not in source:
        column = split.get("column", "split")
        split.set("data.train", [source | {"where": {column: 0}}])
        split.set("data.eval", [source | {"where": {column: {"min": 1, "max": 2}}}], *keys)
        return
    held_out = {"hold_out": share}
    if kind == "stratify":
        held_out["stratify_by"] = split.get("column")
    elif kind == "hash":
        held_out["group_by"] = split.get("column")
    elif kind != "random":
        split.refuse("type", f"{kind} split of these rows", "Split the file, or write random.")
    split.set("data.eval", held_out if share else None, *keys)


def _length(trainer: Conversion) -> None:
    """Converts the batch size, the length of the run, and when it is evaluated."""

    def number(key: str) -> int | None:
        value = trainer.get(key)
        return value if isinstance(value, int) else None  # or it is auto

    rows = (number("batch_size") or 1) * (number("gradient_accumulation_steps") or 1) * trainer.devices
    keys = ("batch_size", "gradient_accumulation_steps", "effective_batch_size")
    trainer.set("trainer.batch_size", number("effective_batch_size") or rows, *keys)
    if trainer.get("train_steps"):
        trainer.set("trainer.max_steps", trainer.get("train_steps"), "train_steps", "epochs")
    else:
        trainer.copy("trainer.epochs", "epochs", 100)
    trainer.set("trainer.seed", 42)
    if "data.eval" not in trainer.recipe:
        return
    every = trainer.get("steps_per_checkpoint") or f"{1 / (trainer.get('checkpoints_per_epoch') or 1):.4g} epochs"
    trainer.set("trainer.eval_every", every, "steps_per_checkpoint", "checkpoints_per_epoch")
    trainer.set("trainer.keep_best", "loss")
    patience = trainer.get("early_stop", 5)
    trainer.set("trainer.early_stopping", patience if patience > 0 else None, "early_stop")


def _optimizer(c: Conversion) -> None:
    """Converts the optimizer, its schedule and clipping."""
    c.translate("optimizer.type", "trainer.optimizer.type", _OPTIMIZERS)
    c.copy("optimizer.learning_rate", "trainer.learning_rate", 1e-3)
    c.copy("optimizer.betas", "trainer.optimizer.betas")
    c.copy("optimizer.epsilon", "trainer.optimizer.eps")
    c.copy("optimizer.weight_decay", "trainer.optimizer.weight_decay")
    schedules = {"cosine": "cosine", "linear": "linear", "wsd": "wsd", "none": "constant"}
    c.translate("optimizer.schedule", "trainer.learning_rate_scheduler.decay", schedules, "none")
    c.copy("optimizer.warmup", "trainer.learning_rate_scheduler.warmup_fraction", 0)
    clipping = "trainer.gradient_clipping.clipglobalnorm"
    c.set("optimizer.max_grad_norm", c.nullable(clipping, 0.5) or NULL, clipping)
