"""Makes models with random weights and a tokenizer for them, so that nothing has to be downloaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ftcli.model.base import explained, hub_options
from ftcli.recipe.models import BaseModel

SMALL_VOCABULARY = 512
_SETTINGS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SIZES = {
    "tiny": (SMALL_VOCABULARY, 128, 256, 2, 2, 1),
    "30m": (16384, 512, 2048, 6, 8, 2),
    "1b": (49152, 2048, 8192, 16, 32, 8),
}
_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(files: Sequence[str] = (), vocabulary: int = SMALL_VOCABULARY) -> Any:
    """Returns a ChatML tokenizer with a token for each byte, and for the longer pieces that it learns from `files`."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    options: dict[str, Any] = {"special_tokens": _SPECIALS, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train(list(files), trainers.BpeTrainer(vocab_size=vocabulary, show_progress=False, **options))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_SPECIALS[2], pad_token=_SPECIALS[0], chat_template=_CHATML
    )


def llama(size: str) -> Any:
    """Returns the config of a Llama at one of SIZES."""
    settings: dict[str, Any] = dict(zip(_SETTINGS, SIZES[size], strict=True))
    if size == "tiny":  # with the usual weights, so narrow a model attends evenly, and hides a fault in attention
        settings["initializer_range"] = 0.08
    return AutoConfig.for_model("llama", tie_word_embeddings=True, eos_token_id=2, **settings)


def mixture() -> Any:
    """Returns the config of a tiny mixture of experts."""
    settings: dict[str, Any] = dict(zip(_SETTINGS, SIZES["tiny"], strict=True))
    return AutoConfig.for_model("mixtral", eos_token_id=2, num_local_experts=4, num_experts_per_tok=2, **settings)


def cut_down(spec: BaseModel, vocabulary: int | None = None) -> Any:
    """Returns a model's text config, cut to the fewest layers that have each of its layer types, and at least two.

    `vocabulary`, if given, replaces the size of its vocabulary.
    """
    with explained(spec, "base_model"):
        config = AutoConfig.from_pretrained(spec.name, **hub_options(spec)).get_text_config(decoder=True)
    layers = config.num_hidden_layers
    types = list(getattr(config, "layer_types", None) or ())
    kept = min(layers, max([2, *(types.index(kind) + 1 for kind in types)]))
    if getattr(config, "num_kv_shared_layers", 0) and 2 * kept <= layers:  # these read the keys of as many before them
        config.num_kv_shared_layers = kept
        kept *= 2
    by_layer = config.to_dict().get("per_layer_config")
    # Any setting with one entry for each layer is cut alike.
    for name, value in list(vars(config).items()):
        if isinstance(value, list | tuple) and len(value) == layers and name != "architectures":
            setattr(config, name, value[:kept])
    config.update({"num_hidden_layers": kept, "vocab_size": vocabulary or config.vocab_size, **_TOKEN_IDS})
    if by_layer:
        config.per_layer_config = {int(index): settings for index, settings in by_layer.items() if int(index) < kept}
    vars(config).pop("quantization_config", None)
    return config


def skeleton(config: Any, trusted: bool = False) -> Any:
    """Builds the model on the meta device, where its weights have shapes and take no memory."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=trusted)


def save_random(config: Any, folder: Path, seed: int, device: torch.device, trusted: bool = False) -> None:
    """Saves a model with random weights in `folder`, in bf16 as published models are.

    The weights are drawn on `device`, since a CPU takes long over a billion numbers.
    """
    torch.manual_seed(seed)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, trust_remote_code=trusted)
    model.save_pretrained(folder)
