"""Writes the model card, which says what a saved model came from and how to load it."""

import os
from typing import Any

import yaml

from ftcli.disk.kinds import MANIFEST
from ftcli.model.base import ModelInfo
from ftcli.model.checkpoint import load_report
from ftcli.model.export import Exporter
from ftcli.model.heads import Classifier, Embedder
from ftcli.model.loading import auto_class, needs_eager_attention, unquantised_modules
from ftcli.model.quantised import SETTINGS, stored_as
from ftcli.model.structure import expert_count, is_bidirectional
from ftcli.recipe.data import Task
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Problem
from ftcli.runs.advice import drift_in_words

_DEQUANTISING_CONFIGS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
_PROMPT_KEYS = {"system", "prompt", "fallback_prompt", "tools", "second_text", "query"}
_KINDS = {
    Task.SCORED_PAIRS: "A reward model from",
    Task.CLASSES: "A classifier from",
    Task.RANKED: "A reranker from",
    Task.EMBEDDED: "An embedding model from",
}
_OUTPUTS = {
    Problem.SINGLE_LABEL: "A softmax of `logits` gives the probability of each label in `config.id2label`",
    Problem.MULTI_LABEL: "A sigmoid of `logits` gives the probability of each label in `config.id2label`",
    Problem.REGRESSION: "The number is `logits[:, 0]`",
}


def model_card(recipe: Recipe, exporter: Exporter, evaluation: list[str], step: int, drift: float | None) -> str:
    """Returns the README.md of a saved model. `evaluation` has the lines of a table of its scores."""
    base = recipe.base_model
    header: dict[str, Any] = {"library_name": "peft" if exporter.saves_adapter else "transformers", "tags": ["ftcli"]}
    if not os.path.isabs(base.name):
        header["base_model"] = base.name
    sources = [source for _, source in recipe.data.sources("train")]
    names = ", ".join(f"`{source.name}`" for source in sources)
    kind = kind_of_model(recipe, exporter.saves_adapter)
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"{kind} `{base.name}`, trained with ftcli ({recipe.trainer.type}) on {names} "
        f"for {step:,} steps of {recipe.trainer.batch_size} records.",
        f"## Use\n\n```python\n{loading_code(recipe, exporter)}\n```",
    ]
    if exporter.base.head:
        sections.append(how_to_read(exporter.base, has_template=bool(exporter.template)))
    templates = [recipe.data.completed(source).model_dump(include=_PROMPT_KEYS) for source in sources]
    templates.append(recipe.preprocessing.model_dump(include={"chat_template_args"}))
    given = [{key: value for key, value in template.items() if value} for template in templates]
    blocks = dict.fromkeys(f"```yaml\n{yaml.safe_dump(keys, allow_unicode=True)}```" for keys in given if keys)
    if blocks:
        sections += ["Build prompts as training did:", *blocks]
    if drift is not None:
        sections.append(drift_in_words(drift))
    if evaluation:
        sections += ["## Evaluation", "\n".join(evaluation)]
    sections.append(f"`{MANIFEST}` lists the files that ftcli wrote here, with their checksums.")
    return "\n\n".join(sections) + "\n"


def how_to_read(base: ModelInfo, has_template: bool) -> str:
    """Returns the sentence that says what a model with a head is given, and where its output is."""
    head = base.head
    if not isinstance(head, Classifier):
        return "`model.encode_query(texts)` and `model.encode_document(texts)` give vectors to compare by cosine."
    if head.problem:
        for_pairs = "If its rows were pairs of texts, call `tokenizer(text, second_text, truncation=True)` instead."
        return f"{_OUTPUTS[head.problem]}, for `tokenizer(text, truncation=True)`. {for_pairs}"
    if head.ranks_passages:
        score = "The score is `logits[:, 0]`, for `tokenizer(query, passage, truncation=True)`"
        return f"{score}. sentence-transformers' `CrossEncoder` gives the same."
    text = "`tokenizer.apply_chat_template(messages)`" if has_template else "prompt + answer + `eos_token`"
    if is_bidirectional(base.config):
        text = "`tokenizer(prompt, answer, truncation=True)`"
    return f"The reward is `logits[:, 0]`, for the tokens of {text}."


def kind_of_model(recipe: Recipe, is_adapter: bool) -> str:
    """Returns the words before the base model's name in a card. `is_adapter` says that the folder has only that."""
    if recipe.trainer.task in _KINDS:
        return _KINDS[recipe.trainer.task]
    if not recipe.adapter:
        return "A full fine-tune of"
    if is_adapter:
        return "A LoRA adapter for"
    return "A merged LoRA fine-tune of"


def loading_code(recipe: Recipe, exporter: Exporter) -> str:
    """Returns Python source that loads the saved model as training had it."""
    auto = auto_class(exporter.base).__name__
    trust = ", trust_remote_code=True" if recipe.base_model.trust_remote_code else ""
    if isinstance(exporter.base.head, Embedder):
        return f'from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer("."{trust})'
    options = trust
    if needs_eager_attention(exporter.base):  # or some versions of transformers leave the attention soft-cap out
        options += ', attn_implementation="eager"'
    variable, reader = ("processor", "AutoProcessor") if exporter.processor else ("tokenizer", "AutoTokenizer")
    imports = f"from transformers import {auto}, {reader}"
    if exporter.saves_adapter and _is_base_stock(recipe, exporter.model):
        lines = _adapter_code(recipe, exporter, imports, options)
    else:
        folder = 'folder = "."'
        if exporter.saves_adapter:
            folder = 'folder = "merged"  # from `ftcli export RUN -o merged`: transformers may load another base'
        lines = [imports, "", folder, f"model = {auto}.from_pretrained(folder{options})"]
    return "\n".join([*lines, f"{variable} = {reader}.from_pretrained(folder{trust})"])


def _is_base_stock(recipe: Recipe, model: Any) -> bool:
    """Returns whether transformers is known to load the base with the weights that the adapter was trained on."""
    spec = recipe.base_model
    has_rounded_experts = spec.quantization and spec.quantize_experts and expert_count(model.config)
    is_rounded_by_ftcli = has_rounded_experts or spec.quantize_embeddings or recipe.trainer.quantize_for
    return load_report(model).is_read_by_transformers and not is_rounded_by_ftcli


def _adapter_code(recipe: Recipe, exporter: Exporter, imports: str, options: str) -> list[str]:
    """Returns the lines that load the base model and put the adapter on it. `options` are from_pretrained's."""
    base = recipe.base_model
    lines = ['folder = "."']
    if base.revision:
        options = f", revision={base.revision!r}{options}"
    dequantising_config = _DEQUANTISING_CONFIGS.get(exporter.base.dequantised_from or "")
    if base.quantization and not stored_as(exporter.base.config):
        settings = dict(SETTINGS[base.quantization])
        if exporter.processor:
            settings["llm_int8_skip_modules"] = unquantised_modules(exporter.base)
        arguments = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        imports += ", BitsAndBytesConfig"
        lines.append(f"quantization = BitsAndBytesConfig({arguments})  # as in training")
        options += ", quantization_config=quantization"
    elif dequantising_config:
        imports += f", {dequantising_config}"
        options += f", quantization_config={dequantising_config}(dequantize=True)"
    lines.append(f"base = {auto_class(exporter.base).__name__}.from_pretrained({base.name!r}{options})")
    if exporter.base.grown:
        lines.append(f"base.resize_token_embeddings({exporter.base.text_config.vocab_size})")
    lines.append("base.generation_config = GenerationConfig.from_pretrained(folder)")
    lines.append("model = PeftModel.from_pretrained(base, folder)")
    return ["from peft import PeftModel", f"{imports}, GenerationConfig", "", *lines]
