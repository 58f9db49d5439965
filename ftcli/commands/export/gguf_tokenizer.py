"""Makes llama.cpp tokenise as training did. Each fact is read from the run's tokenizer, and not from its family."""

import json
import re
from pathlib import Path
from typing import Any

from ftcli.commands.model_source import Model
from ftcli.data.encode.tokens import Tokens
from ftcli.serving.llama_cpp import Metadata
from ftcli.serving.ollama import BUILT_IN_RENDERERS

_SPACE = "\u2581"  # as SentencePiece spells it
_PHI_3 = re.compile(r"phi-?3")
_PHI_3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


def bos_ids(model: Model) -> list[int]:
    """Returns a list of BOS's id if every prompt began with that token in training, or else an empty list."""
    tokens = model.merger.tokens
    start = tokens.encode(model.merger.renderer.sample) if uses_template(model) else tokens.leading_ids
    return [token for token in start[:1] if token == tokens.tokenizer.bos_token_id]


def uses_template(model: Model) -> bool:
    """Returns whether the training rows went through a chat template."""
    return bool(model.merger.renderer.template and model.stored.has_chats)


def token_metadata(model: Model, reasoning_tags: tuple[str, str] | None) -> Metadata:
    """Returns the GGUF metadata with which servers begin a prompt and end an answer as training did."""
    tokens = model.merger.tokens
    bos = bos_ids(model)
    # llama.cpp has room for two stop tokens beside EOS. Ollama reads a list, and has a default for a missing eot.
    others = [token for token in model.trained_stop_ids if token != tokens.tokenizer.eos_token_id]
    values: dict[str, Any] = dict(zip(("eot_token_id", "eom_token_id"), others or model.stop_ids[:1], strict=False))
    # A served prompt must have BOS once if training added it, and otherwise not at all.
    # Ollama's built-in renderers write BOS themselves, and its tokenizer would add another.
    is_written = uses_template(model) and model.base.config.model_type.startswith(BUILT_IN_RENDERERS)
    values |= {"eos_token_ids": model.stop_ids, "add_bos_token": bool(bos) and not is_written, "add_eos_token": False}
    if bos:
        values["bos_token_id"] = bos[0]
    if _is_sentencepiece(tokens):
        # Without this setting, the first words of a Llama 2 or Mistral prompt would get other tokens than in training.
        # llama.cpp has one setting for the start of a text and for what follows a special token.
        at_start, after_special = space_prefixes(model)
        values["add_space_prefix"] = after_special if uses_template(model) else at_start
    # A server leaves special tokens out of an answer, and could then not find the end of the reasoning.
    in_tags = {token for tag in reasoning_tags or () for token in tokens.encode(tag)}
    visible = (in_tags & tokens.special_ids) - set(model.stop_ids)
    return Metadata({f"tokenizer.ggml.{name}": value for name, value in values.items()}, sorted(visible))


def space_prefixes(model: Model) -> tuple[bool, bool]:
    """Returns whether the tokenizer puts a space before a text, and whether it does so after a special token."""
    tokens = model.merger.tokens
    at_start = tokens.encode("a")[0]
    after_special = tokens.encode(tokens.spelling(model.stop_ids[0]) + "a")[1]
    return tokens.spelling(at_start).startswith(_SPACE), tokens.spelling(after_special).startswith(_SPACE)


def missing_space(model: Model) -> str:
    """Returns the space that the tokenizer puts before a chat that starts with text, if llama.cpp will not."""
    if not uses_template(model) or space_prefixes(model) != (True, False):
        return ""
    sample = model.merger.renderer.sample
    is_special = model.merger.tokens.encode(sample)[0] in model.merger.tokens.added
    if is_special or sample.startswith(" "):
        return ""
    return " "


def name_in_file(model: Model, name: str) -> str:
    """Returns the model's name for the GGUF file, which mentions Phi-3 only if the tokenizer acts like Phi-3's.

    llama.cpp drops the spaces after special tokens for any model whose name has that.
    """
    tokens = model.merger.tokens
    markers = [tokens.added[token] for token in model.merger.renderer.marker_ids if token in tokens.added]
    if any(marker.rstrip for marker in markers) and tokens.tokenizer.get_vocab().keys() >= _PHI_3_TOKENS:
        if _PHI_3.search(name):
            return name
        return f"{name} (phi3)"
    return _PHI_3.sub("phi_3", name)


def _is_sentencepiece(tokens: Tokens) -> bool:
    backend = getattr(tokens.tokenizer, "backend_tokenizer", None)
    return backend is not None and getattr(backend.model, "byte_fallback", False)


def write_sentencepiece_model(model: Model, folder: Path) -> None:
    """Writes the tokenizer.model that transformers no longer saves, if the base model lacked it too.

    Without it, the converter refuses Gemma and Phi-3, and gives all of Llama's tokens the same score. llama.cpp
    merges the pair with the highest score first, so a token's score follows from the rank of its merge.
    """
    path = folder / "tokenizer.model"
    if path.exists() or not _is_sentencepiece(model.merger.tokens):
        return
    bpe = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    if bpe["type"] != "BPE":
        return
    from sentencepiece import sentencepiece_model_pb2

    ranks: dict[str, int] = {}
    for rank, pair in enumerate(bpe["merges"]):
        ranks.setdefault("".join(pair), rank)
    proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    proto.trainer_spec.model_type = proto.trainer_spec.BPE
    proto.trainer_spec.byte_fallback = True
    unknown = bpe["unk_token"] or "<unk>"
    for text in sorted(bpe["vocab"], key=bpe["vocab"].get):
        piece = proto.pieces.add(piece=text, score=-ranks.get(text, len(bpe["merges"])))
        if text == unknown:
            piece.type = piece.UNKNOWN
        elif re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            piece.type = piece.BYTE
    path.write_bytes(proto.SerializeToString())
