"""Tiny random checkpoints with the files, tokenizers and chat templates of published families."""

import io
import json
import struct
import sys
from pathlib import Path

import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from toys import save_model, tiny_model

SOURCE = Path(sys.prefix, "llama.cpp")  # from `make servers`
SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
SHAPE |= {"num_hidden_layers": 1, "max_position_embeddings": 512, "initializer_range": 0.05}
_GEMMA_3 = (
    "{{ bos_token }}{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for m in (messages[1:] if system else messages) %}<start_of_turn>{{ 'user' if m.role == 'user' else 'model' }}"
    "{{ '\n' + (system if loop.first else '') + m.content | trim }}<end_of_turn>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model{{ '\n' }}{% endif %}"
)
_PHI_4 = (
    "{% for m in messages %}<|im_start|>{{ m.role }}<|im_sep|>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant<|im_sep|>{% endif %}"
)
_ZEPHYR = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + eos_token + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)
_CL100K_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def template(name):
    return (SOURCE / "models/templates" / f"{name}.jinja").read_text()


def _vocabulary(name):
    """Returns a real tokenizer's tokens, their types and its merges. The converter takes no unknown byte-level BPE."""
    content = (SOURCE / f"models/ggml-vocab-{name}.gguf").read_bytes()

    def array(key):  # llama.cpp's reader takes half a minute for these
        file = io.BytesIO(content.partition(f"tokenizer.ggml.{key}\t".encode())[2][3:])
        kind, count = struct.unpack("<IQ", file.read(12))
        if kind != 8:  # not strings
            return struct.unpack(f"<{count}i", file.read(4 * count))
        return [file.read(int.from_bytes(file.read(8), "little")).decode() for _ in range(count)]

    tokens, kinds, merges = map(array, ("tokens", "token_type", "merges"))
    return tokens, kinds, [tuple(merge.split(" ")) for merge in merges]


def _sentencepiece(folder, tokenizer_class, **options):
    """Trains a tokenizer.model in `folder`, and returns transformers' reading of it."""
    text = Path(json.__file__).read_text().splitlines()
    options |= {"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "normalization_rule_name": "identity"}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_writer=model, remove_extra_whitespaces=False, minloglevel=2, **options
    )
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return tokenizer_class.from_pretrained(folder, add_bos_token=True)


def _save(folder, family, tokenizer, **changes):
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") or 0 for name in ("bos", "eos", "pad")}
    return save_model(tiny_model(family, **SHAPE | ids | {"vocab_size": len(tokenizer)} | changes), folder, tokenizer)


def _gemmas_tokenizer(folder):
    pieces = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"}
    return _sentencepiece(folder, transformers.GemmaTokenizer, add_dummy_prefix=False, **pieces)


def gemma_4(folder):
    """Ollama has a built-in renderer for it. Both servers turn its thinking on unless they are told otherwise."""
    tokenizer = _gemmas_tokenizer(folder)
    tokenizer.add_tokens(["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"], special_tokens=True)
    tokenizer.chat_template = template("google-gemma-4-31B-it")
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
    return _save(folder, "gemma4_text", tokenizer, global_head_dim=64, hidden_size_per_layer_input=0, **layers)


def gemma_3(folder):
    tokenizer = _gemmas_tokenizer(folder)
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    tokenizer.chat_template = _GEMMA_3
    layers = {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "sliding_window": 128,
    }
    return _save(folder, "gemma3_text", tokenizer, query_pre_attn_scalar=32, **layers)


def llama_2(folder):
    """Its chats start with plain text. Like any model that transformers 5 has saved, it has no tokenizer.model."""
    tokenizer = _sentencepiece(folder, transformers.LlamaTokenizer)
    tokenizer.chat_template = _ZEPHYR
    _save(folder, "llama", tokenizer)
    (folder / "tokenizer.model").unlink()
    return folder


def phi_3(folder):
    """Its markers take the spaces that follow them, and each piece of text gets a space in front."""
    tokenizer = _sentencepiece(folder, transformers.LlamaTokenizer)
    backend = tokenizer.backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always", split=False)
    markers = ["<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    backend.add_special_tokens([AddedToken(marker, rstrip=marker != markers[0]) for marker in markers])
    chat = template("microsoft-Phi-3.5-mini-instruct")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=markers[0], unk_token="<unk>", chat_template=chat
    )
    return _save(folder, "phi3", tokenizer, original_max_position_embeddings=512)


def phi_4(folder):
    """Its vocabulary is the start of Llama 3's."""
    tokens, _, merges = _vocabulary("llama-bpe")
    ids = {token: index for index, token in enumerate(tokens[:100256])}
    backend = Tokenizer(models.BPE(ids, [pair for pair in merges if {*pair, "".join(pair)} <= ids.keys()]))
    words = pre_tokenizers.Split(Regex(_CL100K_WORDS), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|im_sep|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=_PHI_4
    )
    _save(folder, "phi3", tokenizer, original_max_position_embeddings=512, tie_word_embeddings=True)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    return folder


def qwen_3_5(folder):
    """It has a vision tower, linear attention, and a layer for multi-token prediction."""
    tokens, kinds, merges = _vocabulary("qwen35")
    ids = {token: index for index, token in enumerate(tokens) if kinds[index] != 5}  # 5 is padding
    tokenizer = transformers.Qwen3_5Tokenizer(vocab=ids, merges=merges, eos_token="<|im_end|>")
    tokenizer.add_tokens([token for token in ids if kinds[ids[token]] == 3], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template("Qwen3.5-4B")
    rope = {"rope_theta": 1e7, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
    text = SHAPE | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "rope_parameters": rope}
    text |= {"num_hidden_layers": 4, "mtp_num_hidden_layers": 1, "hidden_size": 32, "tie_word_embeddings": True}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=tower, tie_word_embeddings=True)
    torch.manual_seed(0)
    save_model(transformers.Qwen3_5ForConditionalGeneration(config), folder, tokenizer)
    weights = load_file(folder / "model.safetensors")
    last = "model.language_model.layers.3."
    weights |= {name.replace(last, "mtp.layers.0."): weights[name].clone() for name in weights if last in name}
    weights |= {
        f"mtp.{name}.weight": torch.zeros(32) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    save_file(weights | {"mtp.fc.weight": torch.zeros(32, 64)}, folder / "model.safetensors", {"format": "pt"})
    return folder
