"""A config of Ludwig's for a language model, with Ludwig's defaults. It names its columns, and not its data."""

from typing import Any

from ftcli.commands.init.convert import sources
from ftcli.commands.init.convert import trainer_arguments as shared
from ftcli.commands.init.convert.ledger import NULL, Conversion, Fate, literal, renamed
from ftcli.data.formats.detect import as_template
from ftcli.errors import InputError

_TASK_PROMPT = "SAMPLE INPUT: {__sample__}\n\nUSER: Complete the following task: {__task__}\n\nASSISTANT:\n"
_OPTIMIZERS = {"*adam*8bit": "adamw_8bit", "*adam": "adamw", "*adamw": "adamw", "sgd": "sgd", "adafactor": "adafactor"}
_NOT_NEEDED = {
    "ftcli starts its own processes": "backend",
    "`ftcli generate` has flags for that": "generation",
    "memory is planned, and micro-batches never change the result": "trainer.eval_batch_size trainer.max_batch_size "
    "trainer.enable_gradient_checkpointing",
    "the quantised layers compute in trainer.precision": "quantization.*compute_dtype",
    "only the config's own version": "ludwig_version",
    "`ftcli export` merges an adapter": "adapter.postprocessor",
    "that only says how much is logged or cached": "trainer.enable_profiling trainer.evaluate_training_set",
}
_USUAL = {"adapter.bias_type": "none"}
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
    if (kind := c.get("trainer.type", "none")) == "none":
        raise InputError(f"{c.path} does not train: it has no trainer.type.\n  Add trainer: {{type: finetune}}.")
    if kind not in ("finetune", "dpo", "orpo", "kto"):
        c.refuse("trainer.type", f"conversion for Ludwig's {kind} trainer")
    c.set("trainer.type", {"finetune": "sft", "orpo": "dpo"}.get(kind, kind), "trainer.type", "model_type")
    _model(c, kind)
    _columns(c, kind)
    _length(c)
    _optimizer(c)
    if kind != "finetune":
        c.set("trainer.loss", "orpo" if kind == "orpo" else None)
        c.translate("trainer.loss", "trainer.dpo_loss_type", {"sigmoid": "sigmoid", "ipo": "ipo"})
        c.copy("trainer.beta", f"trainer.{kind}_beta" if c.get(f"trainer.{kind}_beta") else "trainer.beta")
        c.copy("trainer.label_smoothing", "trainer.dpo_label_smoothing")
        c.copy("trainer.good_weight", "trainer.desirable_weight")
        c.copy("trainer.bad_weight", "trainer.undesirable_weight")
    c.only_as(_USUAL)
    c.not_needed(_NOT_NEEDED)
    c.differs(_DIFFERENCES)


def _model(c: Conversion, kind: str) -> None:
    c.set("base_model.name", c.place(c.get("base_model")), "base_model")
    c.set("base_model.trust_remote_code", c.get("trust_remote_code") or None, "trust_remote_code")
    if c.get("quantization") is not None:
        c.translate("base_model.quantization", "quantization.bits", {4: "nf4", 8: "int8"}, 4)
        for key in ("quantization.quantization_type", "quantization.bnb_4bit_quant_type"):
            c.translate("base_model.quantization", key, {"nf4": None})
    if not c.get("adapter"):
        return
    if (adapter := c.get("adapter.type", c.get("adapter"))) != "lora":
        c.refuse("adapter.type", f"{adapter} adapter")
    c.set("adapter.type", "lora", "adapter.type" if c.get("adapter.type") else "adapter")
    c.copy("adapter.r", "adapter.r", 8)
    c.copy("adapter.alpha", "adapter.alpha", 2 * c.recipe["adapter.r"])
    if kind == "finetune":
        c.copy("adapter.dropout", "adapter.dropout", 0.05)
    c.settle(Fate.NOT_NEEDED, "this trainer runs without dropout", "adapter.dropout")
    shared.convert_targets(c, "adapter.target_modules", ["q_proj", "v_proj"])
    c.set("adapter.rslora", c.get("adapter.use_rslora") or None, "adapter.use_rslora")
    c.set("adapter.dora", c.get("adapter.use_dora") or None, "adapter.use_dora")
    c.copy("adapter.lora_plus", "adapter.loraplus_lr_ratio")


def _columns(c: Conversion, kind: str) -> None:
    features = [*c.get("input_features", []), *c.get("output_features", [])]
    if len(features) != 2 or any(feature.get("type") not in ("text", "category") for feature in features):
        c.refuse("input_features", "features but one text in and one text out")
    asked, answer = (str(as_template(feature.get("column") or feature["name"])) for feature in features)
    text = c.get("prompt.template", _TASK_PROMPT if c.get("prompt.task") else "{__sample__}")
    prompt = renamed(
        text, {"__sample__": asked, "__task__": literal(c.get("prompt.task", ""))}, others_are_columns=True
    )
    named = ("name", "type", "column")
    c.set("data.prompt", prompt, "prompt.template", "prompt.task", *(f"input_features.0.{name}" for name in named))
    ours = "data.chosen" if kind in ("dpo", "orpo") else "data.completion"
    c.set(ours, answer, *(f"output_features.0.{name}" for name in named))
    if kind in ("dpo", "orpo"):
        c.set("data.rejected", as_template(c.get("trainer.rejected_column", "rejected")), "trainer.rejected_column")
    if kind == "kto":
        c.copy("data.label", "trainer.label_column")
    c.set("preprocessing.chat_template", "none")
    c.copy("preprocessing.global_max_sequence_length", "preprocessing.global_max_sequence_length")
    c.set("data.shuffle", False if c.get("trainer.should_shuffle") is False else None, "trainer.should_shuffle")
    if c.data:
        _rows(c)


def _rows(c: Conversion) -> None:
    """Converts Ludwig's sampling of the rows, and then its split."""
    source = sources.locate(c, "DATA", {})[0]
    if size := c.get("preprocessing.sample_size"):
        source["limit"] = size
    elif (ratio := c.get("preprocessing.sample_ratio", 1)) < 1:
        source["limit"] = max(1, round(ratio * sources.row_count(c, "preprocessing.sample_ratio", source)))
    c.set("data.train", [source], "preprocessing.sample_size", "preprocessing.sample_ratio")
    _split(c, source)


def _split(c: Conversion, source: dict[str, Any]) -> None:
    """Ludwig's validation and test rows are held out together."""
    kind = c.get("preprocessing.split.type", "random")
    share = round(1 - c.get("preprocessing.split.probabilities", [0.7])[0], 6)
    by = {"stratify": "stratify_by", "hash": "group_by"}
    keys = [f"preprocessing.split.{name}" for name in ("type", "column", "probabilities")]
    if kind == "fixed" and "limit" not in source:
        column = c.get("preprocessing.split.column", "split")
        c.set("data.train", [source | {"where": {column: 0}}])
        c.set("data.eval", [source | {"where": {column: {"min": 1, "max": 2}}}], *keys)
        return
    if kind not in ("random", *by):
        c.refuse("preprocessing.split.type", f"{kind} split of these rows", "Split the file, or write random.")
    held: dict[str, Any] = {"hold_out": share} | ({by[kind]: c.get("preprocessing.split.column")} if kind in by else {})
    c.set("data.eval", held if share else None, *keys)


def _length(c: Conversion) -> None:
    def number(name: str) -> int | None:
        return value if isinstance(value := c.get(f"trainer.{name}"), int) else None  # or it is auto

    rows = (number("batch_size") or 1) * (number("gradient_accumulation_steps") or 1) * c.devices
    keys = (f"trainer.{name}" for name in ("batch_size", "gradient_accumulation_steps", "effective_batch_size"))
    c.set("trainer.batch_size", number("effective_batch_size") or rows, *keys)
    if c.get("trainer.train_steps"):
        c.set("trainer.max_steps", c.get("trainer.train_steps"), "trainer.train_steps", "trainer.epochs")
    else:
        c.copy("trainer.epochs", "trainer.epochs", 100)
    c.set("trainer.seed", 42)
    if "data.eval" not in c.recipe:
        return
    every = c.get("trainer.steps_per_checkpoint") or f"{1 / (c.get('trainer.checkpoints_per_epoch') or 1):.4g} epochs"
    c.set("trainer.eval_every", every, "trainer.steps_per_checkpoint", "trainer.checkpoints_per_epoch")
    c.set("trainer.keep_best", "loss")
    patience = c.get("trainer.early_stop", 5)
    c.set("trainer.early_stopping", patience if patience > 0 else None, "trainer.early_stop")


def _optimizer(c: Conversion) -> None:
    c.translate("optimizer.type", "trainer.optimizer.type", _OPTIMIZERS)
    if c.get("trainer.learning_rate") != "auto":
        c.copy("optimizer.learning_rate", "trainer.learning_rate", 1e-3)
    c.differs({"ftcli's default rate stands for auto": "trainer.learning_rate"})
    c.copy("optimizer.betas", "trainer.optimizer.betas")
    c.copy("optimizer.epsilon", "trainer.optimizer.eps")
    c.copy("optimizer.weight_decay", "trainer.optimizer.weight_decay")
    schedules = {"cosine": "cosine", "linear": "linear", "wsd": "wsd", "none": "constant"}
    c.translate("optimizer.schedule", "trainer.learning_rate_scheduler.decay", schedules, "none")
    c.copy("optimizer.warmup", "trainer.learning_rate_scheduler.warmup_fraction", 0)
    clipping = "trainer.gradient_clipping.clipglobalnorm"
    c.set("optimizer.max_grad_norm", c.nullable(clipping, 0.5) or NULL, clipping)
