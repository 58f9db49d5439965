"""The model card: what a saved model came from, and how to load it."""

import os
from typing import Any

import yaml

from ftcli.disk.kinds import MANIFEST
from ftcli.model.checkpoint import load_report
from ftcli.model.export import Exporter
from ftcli.model.loading import auto_class, needs_eager_attention, unquantised_modules
from ftcli.model.quantised import SETTINGS, stored_as
from ftcli.recipe.schema import Recipe

_DEQUANTISING_CONFIGS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def model_card(recipe: Recipe, exporter: Exporter, evaluation: list[str], step: int) -> str:
    """Returns the README.md of a saved model. `evaluation` has the lines of a table of its scores."""
    base = recipe.base_model
    header: dict[str, Any] = {"library_name": "peft" if exporter.saves_adapter else "transformers", "tags": ["ftcli"]}
    if not os.path.isabs(base.name):
        header["base_model"] = base.name
    sources = [source for _, source in recipe.data.sources("train")]
    names = ", ".join(f"`{source.name}`" for source in sources)
    kind = "A LoRA adapter for" if recipe.adapter else "A full fine-tune of"
    kind = "A merged LoRA fine-tune of" if recipe.adapter and not exporter.saves_adapter else kind
    kind = "A reward model from" if exporter.base.scalar else kind
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"{kind} `{base.name}`, trained with ftcli ({recipe.trainer.type}) on {names} "
        f"for {step:,} steps of {recipe.trainer.batch_size} records.",
        f"## Use\n\n```python\n{loading_code(recipe, exporter)}\n```",
    ]
    if exporter.base.scalar:
        text = "`tokenizer.apply_chat_template(messages)`" if exporter.template else "prompt + answer + `eos_token`"
        sections.append(f"The reward is `logits[:, 0]`, for the tokens of {text}.")
    templates = [
        recipe.data.completed(source).model_dump(include={"system", "prompt", "fallback_prompt", "tools"})
        for source in sources
    ]
    templates.append(recipe.preprocessing.model_dump(include={"chat_template_args"}))
    given = [{key: value for key, value in one.items() if value} for one in templates]
    if blocks := dict.fromkeys(f"```yaml\n{yaml.safe_dump(one, allow_unicode=True)}```" for one in given if one):
        sections += ["Build prompts as training did:", *blocks]
    if evaluation:
        sections += ["## Evaluation", "\n".join(evaluation)]
    sections.append(f"`{MANIFEST}` lists the files that ftcli wrote here, with their checksums.")
    return "\n\n".join(sections) + "\n"


def loading_code(recipe: Recipe, exporter: Exporter) -> str:
    """Python that loads the saved model as training had it."""
    base = recipe.base_model
    auto = auto_class(exporter.base).__name__
    trust = ", trust_remote_code=True" if base.trust_remote_code else ""
    # Some versions of transformers leave an attention soft-cap out unless told otherwise.
    eager = ', attn_implementation="eager"' if needs_eager_attention(exporter.base) else ""
    lines = [f"from transformers import {auto}, AutoTokenizer, GenerationConfig", "", 'folder = "."']
    is_base_readable = load_report(exporter.model).is_read_by_transformers
    if exporter.saves_adapter and not is_base_readable:
        lines[-1] = 'folder = "merged"  # from `ftcli export RUN -o merged`: transformers may misread this base'
    if exporter.saves_adapter and is_base_readable:
        revision = f", revision={base.revision!r}" if base.revision else ""
        lines.insert(0, "from peft import PeftModel")
        rounded = ""
        if base.quantization and not stored_as(exporter.base.config):
            skipped = {"llm_int8_skip_modules": unquantised_modules(exporter.base)} if exporter.processor else {}
            settings = ", ".join(f"{name}={value!r}" for name, value in (SETTINGS[base.quantization] | skipped).items())
            lines[1] = lines[1].replace("GenerationConfig", "BitsAndBytesConfig, GenerationConfig")
            lines.append(f"quantization = BitsAndBytesConfig({settings})  # as in training")
            rounded = ", quantization_config=quantization"
        elif unpacking := _DEQUANTISING_CONFIGS.get(exporter.base.dequantised_from or ""):
            lines[1] = lines[1].replace("GenerationConfig", f"{unpacking}, GenerationConfig")
            rounded = f", quantization_config={unpacking}(dequantize=True)"
        lines.append(f"base = {auto}.from_pretrained({base.name!r}{revision}{trust}{eager}{rounded})")
        if exporter.base.grown:
            lines.append(f"base.resize_token_embeddings({exporter.base.text_config.vocab_size})")
        lines.append("base.generation_config = GenerationConfig.from_pretrained(folder)")
        lines.append("model = PeftModel.from_pretrained(base, folder)")
    else:
        lines[0] = lines[0].removesuffix(", GenerationConfig")
        lines.append(f"model = {auto}.from_pretrained(folder{trust}{eager})")
    if exporter.processor:
        lines = [line.replace("AutoTokenizer", "AutoProcessor") for line in lines]
        return "\n".join([*lines, f"processor = AutoProcessor.from_pretrained(folder{trust})"])
    return "\n".join([*lines, f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})"])
