"""Adds to a saved model's JSON what transformers 4.57 needs, which many servers still pin.

Version 5 writes some settings under new names. 4.57 ignores those, and takes its defaults without a word.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

Settings = dict[str, Any]
_SCALED_BY_DEFAULT = ("apertus", "gpt_oss")  # in 4.57, so plain RoPE must be said
_ROPE_BY_LAYER_TYPE = ("gemma3_text", "gemma3n_text", "olmo3")  # the only such families that 4.57 knows


def write_for_older_transformers(folder: Path, tokenizer: Any) -> None:
    """Adds the older names to the config and the tokenizer's config in `folder`."""
    with (
        edited_json(folder / "config.json") as config,
        edited_json(folder / "tokenizer_config.json") as tokenizer_config,
    ):
        _add_older_names(config)
        _make_tokenizer_loadable(tokenizer_config, tokenizer)
        _make_tokenizer_convertible(tokenizer_config, tokenizer, config.get("model_type"))


@contextmanager
def edited_json(path: Path) -> Iterator[Settings]:
    """Yields a JSON file's settings, and then writes them back. A missing file has none, and stays missing."""
    if not path.is_file():
        yield {}
        return
    settings = json.loads(path.read_bytes())
    yield settings
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _add_older_names(config: Settings) -> None:
    for value in config.values():
        if isinstance(value, dict) and "model_type" in value:  # a part's config, such as text_config
            _add_older_names(value)
    config |= _older_spellings(config)
    if "dtype" in config:
        config["torch_dtype"] = config["dtype"]
    family = config.get("model_type", "")
    rope = config.get("rope_parameters") or {}
    if family in _ROPE_BY_LAYER_TYPE and "full_attention" in rope:
        if family != "olmo3" and rope.get("sliding_attention"):
            config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"] or {}
    if "rope_theta" in rope:
        config |= _older_rope(dict(rope), config)


def _older_spellings(config: Settings) -> Settings:
    """Returns the experts' settings under their old names, such as num_experts for Qwen3's num_local_experts.

    Version 5 keeps a renamed setting's old name as an alias.
    """
    family = config.get("model_type", "")
    if family not in CONFIG_MAPPING:
        return {}
    aliases = CONFIG_MAPPING[family].attribute_map
    return {old: config[new] for old, new in aliases.items() if "expert" in old and new in config}


def _older_rope(rope: Settings, config: Settings) -> Settings:
    """Returns the settings under which 4.57 reads version 5's `rope_parameters`. It changes `rope`."""
    older: Settings = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if config["model_type"].startswith("gpt_neox"):
        older |= {"rotary_emb_base": older["rope_theta"], "rotary_pct": older.get("partial_rotary_factor", 1.0)}
    if "original_max_position_embeddings" in config and rope.get("rope_type") == "longrope":  # Phi-3 takes no more
        rope.pop("original_max_position_embeddings", None)
        rope["type"] = rope.pop("rope_type")
    elif rope.get("rope_type") == "longrope" and rope.get("original_max_position_embeddings"):
        length = rope["original_max_position_embeddings"]
        older["original_max_position_embeddings"] = length  # 4.57 reads it only here, and then ignores `factor`
        if rope.get("factor") and not rope.get("attention_factor"):
            rope["attention_factor"] = math.sqrt(1 + math.log(max(rope["factor"], 1)) / math.log(length))
    is_scaled = rope.get("rope_type") != "default" or bool(rope.keys() - {"rope_type", "type"})
    if is_scaled or config["model_type"] in _SCALED_BY_DEFAULT:
        older["rope_scaling"] = rope
    return older


def _make_tokenizer_convertible(config: Settings, tokenizer: Any, family: str | None) -> None:
    """Adds what llama.cpp's converter reads from the files that 4.57 wrote."""
    # The GGUF file marks these added and special tokens, so that a marker such as <start_of_turn> is one token.
    fields = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
    config["added_tokens_decoder"] = {
        str(token_id): {name: getattr(token, name) for name in fields}
        for token_id, token in tokenizer.added_tokens_decoder.items()
    }
    # The converter tells Phi-4 from Phi-3 by the class's name. transformers 5 ignores that name for this family.
    if family == "phi3" and "\u0120" in tokenizer.get_vocab():  # a byte-level tokenizer's space
        config["tokenizer_class"] = "GPT2Tokenizer"


def _make_tokenizer_loadable(config: Settings, tokenizer: Any) -> None:
    """Changes the tokenizer's config so that 4.57 loads it, and adds the same special tokens."""
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"  # which both versions know
    if isinstance(config.get("extra_special_tokens"), list):  # 4.57 has a mapping under that name
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("model_specific_special_tokens"):
        config["extra_special_tokens"] = config["model_specific_special_tokens"]
    config["model_input_names"] = list(tokenizer.model_input_names)
    # Some of 4.57's classes go by these two, and not by tokenizer.json.
    plain = tokenizer.encode("a", add_special_tokens=False)
    whole = tokenizer.encode("a")
    config["add_bos_token"] = whole[0] != plain[0] and whole[0] == tokenizer.bos_token_id
    config["add_eos_token"] = whole[-1] != plain[-1] and whole[-1] == tokenizer.eos_token_id
