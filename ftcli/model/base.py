"""Finds a model in a folder or on the Hub, and reads everything about it but its weights."""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub
from huggingface_hub import hf_hub_download
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AddedToken,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
)

from ftcli.errors import FtcliError, InputError, RunError, causes, first_line, full_disk, is_out_of_memory
from ftcli.http_client import status_behind
from ftcli.model.carrying import base_file
from ftcli.model.compressed import require_library
from ftcli.model.heads import REWARD_HEAD, Classifier, Head, config_settings, is_classifier, stored_classes
from ftcli.model.quantised import CAN_DEQUANTISE, SETTINGS, forget_quantisation, stored_as, stored_settings
from ftcli.model.structure import is_bidirectional
from ftcli.model.unpacking import INTEGER_KINDS, PACKED_KINDS
from ftcli.recipe.models import BaseModel
from ftcli.recipe.trainers import Problem


@dataclass(frozen=True)
class ModelInfo:
    """Describes a model before its weights are loaded: its config, tokenizer and generation config."""

    spec: BaseModel  # with the revision pinned to a commit, for a Hub model
    config: Any
    tokenizer: Any
    generation_config: Any
    key: str = "base_model"  # where the recipe names it
    head: Head | None = None  # None for a language model
    replaces_head: bool = False  # the checkpoint is a classifier of other labels
    warnings: tuple[str, ...] = ()
    new_token_ids: tuple[int, ...] = ()
    grown: bool = False  # `config` has a larger vocabulary than the checkpoint
    dequantised_from: str | None = None  # how the checkpoint is quantised, unless bitsandbytes keeps it so
    quantization_config: dict[str, Any] = field(default_factory=dict)  # as the checkpoint has it
    sees_images: bool = False  # the run gives it images

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @property
    def lacks_head(self) -> bool:
        """Returns whether it is to be a classifier, and the checkpoint has no trained output layer for that."""
        return isinstance(self.head, Classifier) and (self.replaces_head or not is_classifier(self.config))

    @property
    def stop_ids(self) -> list[int]:
        """Returns the ids of the tokens that the model already stops on."""
        ids = self.generation_config.eos_token_id
        if ids is None:
            ids = getattr(self.text_config, "eos_token_id", None)
        if isinstance(ids, int):
            return [ids]
        return list(ids or ())


def hub_options(spec: BaseModel) -> dict[str, Any]:
    """Returns the arguments that every `from_pretrained` of this model gets."""
    return {"revision": spec.revision, "trust_remote_code": spec.trust_remote_code}


def open_base(spec: BaseModel, head: Head | None = None, key: str = "base_model") -> ModelInfo:
    """Reads all but a model's weights. Without a `head` it is a language model. `key` names the model in errors."""
    with explained(spec, key):
        if not os.path.isabs(spec.name):
            # Pinning the commit makes every later file come from the same revision.
            snapshot = Path(hf_hub_download(spec.name, "config.json", revision=spec.revision)).parent
            spec = spec.model_copy(update={"revision": snapshot.name})
        base = config_alone(spec, head, key)
        config = base.config
        if config.is_encoder_decoder:
            raise InputError(f"{key}: {spec.name} is an encoder-decoder model.\n  Give a causal language model.")
        if head is None:
            _require_language_model(base)
        tokenizer = _load_tokenizer(spec, config, key)
        try:
            generation_config = GenerationConfig.from_pretrained(spec.name, revision=spec.revision or "main")
        except OSError:
            generation_config = GenerationConfig.from_model_config(config)
    has_head_class = type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or spec.trust_remote_code
    if isinstance(head, Classifier) and not has_head_class:
        kind = "reward model" if head == REWARD_HEAD else "classifier"
        cause = f"{key}: transformers has no {kind} for {config.model_type}, so the result could not be loaded."
        raise InputError(f"{cause}\n  Choose a model of another family.")
    return replace(base, tokenizer=tokenizer, generation_config=generation_config)


def _require_language_model(base: ModelInfo) -> None:
    name = f"{base.key}: {base.spec.name}"
    fix = "Give a causal language model."
    if base.key == "base_model":
        fix = "Give a causal language model, or set trainer.type to classify, rerank, embed or reward."
    if is_classifier(base.config):
        raise InputError(f"{name} is a reward model or classifier.\n  {fix}")
    if is_bidirectional(base.config):
        raise InputError(f"{name} is an encoder, which writes no text.\n  {fix}")


def _load_tokenizer(spec: BaseModel, config: Any, key: str) -> Any:
    """Returns the model's tokenizer. It gets the processor's chat template if it has none, or none for images."""
    tokenizer = AutoTokenizer.from_pretrained(spec.name, **hub_options(spec))
    # For a folder without tokenizer files, transformers may build one that knows only special tokens.
    sample = tokenizer.encode("Hello, world", add_special_tokens=False)
    if set(sample) <= set(tokenizer.all_special_ids):
        raise InputError(f"{key}: {spec.name} has no usable tokenizer.\n  Save one beside the model.")
    lacks_images = "vision_config" in config.sub_configs and "image" not in str(tokenizer.chat_template)
    if lacks_images or not tokenizer.chat_template:
        processor_template = base_file(spec, "chat_template.json")
        if processor_template:
            tokenizer.chat_template = json.loads(processor_template.read_bytes())["chat_template"]
    return tokenizer


def config_alone(spec: BaseModel, head: Head | None = None, key: str = "base_model") -> ModelInfo:
    """Reads only a model's config, which is enough to plan with. Its tokenizer and generation config are None."""
    with explained(spec, key):
        config = AutoConfig.from_pretrained(spec.name, **hub_options(spec))
    config.update(config_settings(head))
    base = ModelInfo(spec, config, None, None, key, head, quantization_config=stored_settings(config))
    return replace(base, dequantised_from=_to_dequantise(config, spec, key))


def _to_dequantise(config: Any, spec: BaseModel, key: str) -> str | None:
    """Returns the quantisation that loading must undo, and removes it from the config.

    That is None if the checkpoint is not quantised, or if the recipe asks for the same quantisation.
    """
    stored = stored_as(config)
    if spec.unpack and stored not in PACKED_KINDS:
        raise InputError(f"{key}.unpack: {spec.name} is not stored in FP8, MXFP4 or int4.\n  Remove the key.")
    if stored in (None, spec.quantization):
        return None
    cause = f"{key}: {spec.name} is quantised as {stored}."
    if stored not in CAN_DEQUANTISE:
        raise InputError(f"{cause}\n  Give the unquantised checkpoint.")
    if stored in INTEGER_KINDS:
        require_library(f"{key}: {spec.name}")
    if spec.quantization:
        fix = f"Remove {key}.quantization, since the weights are already quantised."
        if stored not in PACKED_KINDS:
            fix = f"Remove {key}.quantization to have the weights dequantised."
        if stored in SETTINGS:
            fix = f"Set {key}.quantization to {stored}, or remove it to have the weights dequantised."
        raise InputError(f"{cause}\n  {fix}")
    forget_quantisation(config)
    return stored


def with_adapter(base: ModelInfo, folder: Path) -> ModelInfo:
    """Returns `base` with what the adapter in `folder` was trained with: its tokenizer, template and tokens."""
    with explained(BaseModel(name=str(folder)), "adapter.path"):
        config = json.loads((folder / "adapter_config.json").read_bytes())
        if config.get("peft_type") != "LORA" or config.get("task_type") not in ("CAUSAL_LM", None):
            raise InputError(f"adapter.path: {folder} is not a LoRA adapter for generating text.\n  Give one that is.")
        if (folder / "tokenizer_config.json").is_file():
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=base.spec.trust_remote_code)
            base = replace(base, tokenizer=tokenizer)
        if (folder / "generation_config.json").is_file():
            base = replace(base, generation_config=GenerationConfig.from_pretrained(folder))
    made_for = config.get("base_model_name_or_path") or base.spec.name
    if Path(made_for).name != Path(base.spec.name).name:
        base = replace(base, warnings=(f"adapter.path was trained on {made_for}, and base_model is {base.spec.name}",))
    if saves_embeddings(config.get("modules_to_save")):
        return _grown_to_hold(base, [len(base.tokenizer) - 1])
    return _grown_to_hold(base, trained_rows(config.get("trainable_token_indices")))


def saves_embeddings(modules_to_save: Sequence[str] | None) -> bool:
    """Returns whether peft's `modules_to_save` names the embedding, which then trains whole."""
    return any(word in name for name in modules_to_save or () for word in ("embed", "wte"))


def trained_rows(indices: dict[str, list[int]] | list[int] | None) -> set[int]:
    """Returns the token ids in peft's `trainable_token_indices`, whose embedding rows train."""
    if isinstance(indices, dict):
        return {token_id for ids in indices.values() for token_id in ids}
    return set(indices or ())


def with_classes(base: ModelInfo, problem: Problem, labels: Sequence[str]) -> ModelInfo:
    """Returns `base` with a head for these labels. A classifier that has them all keeps its head, and its order."""
    head = Classifier(problem, tuple(labels))
    replaces_head = base.replaces_head
    if is_classifier(base.config):
        stored = stored_classes(base.config)
        if stored.problem == problem and set(labels) <= set(stored.labels):
            head = stored
        else:
            replaces_head = True
    base.config.update(config_settings(head))
    return replace(base, head=head, replaces_head=replaces_head)


def end_texts_with_eos(tokenizer: Any) -> None:
    """Has a decoder's tokenizer end each text with its end-of-text token, which is saved with it.

    That token parts the texts of a pair, and gives a new head one kind of token to be read at.
    """
    ids = tokenizer.encode("a")
    tokenizer.padding_side = "right"
    if tokenizer.eos_token_id not in (None, ids[-1]):
        tokenizer.add_bos_token = ids[0] == tokenizer.bos_token_id
        tokenizer.add_eos_token = True


def with_padding(base: ModelInfo, marker_ids: Collection[int]) -> ModelInfo:
    """Sets a decoder's padding token to one that never ends a sequence, and adds a token if there is none.

    transformers reads a head at the last token that is not padding. `marker_ids` are the chat template's tokens.
    """
    tokenizer = base.tokenizer
    specials = [token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special]
    taken = {None, tokenizer.eos_token_id, *(set(marker_ids) - {tokenizer.bos_token_id})}
    candidates = (tokenizer.pad_token_id, tokenizer.unk_token_id, *specials)
    for token_id in candidates:
        if token_id not in taken and token_id < base.text_config.vocab_size:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(token_id)
            return base
    padded = with_tokens(base, ["<|pad|>"])
    tokenizer.pad_token = "<|pad|>"
    return replace(padded, new_token_ids=base.new_token_ids)  # padding needs no training


def with_tokens(base: ModelInfo, spellings: Sequence[str]) -> ModelInfo:
    """Adds special tokens to the tokenizer, in place. Returns `base` with their ids and a vocabulary to fit."""
    if not spellings:
        return base
    tokens = [AddedToken(spelling, special=True, normalized=False) for spelling in spellings]
    base.tokenizer.add_tokens(tokens, special_tokens=True)
    ids = tuple(dict.fromkeys(base.tokenizer.convert_tokens_to_ids(list(spellings))))
    return _grown_to_hold(replace(base, new_token_ids=ids), ids)


def _grown_to_hold(base: ModelInfo, ids: Collection[int]) -> ModelInfo:
    """Returns `base` with its config's vocabulary grown to the tokenizer's size, if any of `ids` lies beyond it."""
    if max(ids, default=-1) < base.text_config.vocab_size:
        return base
    base.text_config.vocab_size = len(base.tokenizer)
    return replace(base, grown=True)


@contextmanager
def explained(spec: BaseModel, key: str) -> Iterator[None]:
    """Turns a failure to fetch or open the model into an FtcliError, with a cause and a fix."""
    try:
        yield
    except FtcliError:
        raise
    except Exception as error:  # loaders raise anything: their own types, and those of a model's custom code
        if is_out_of_memory(error):
            raise
        raise _explain(spec, key, error) from error


def _explain(spec: BaseModel, key: str, error: BaseException) -> FtcliError:
    chain = causes(error)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(link, kinds) for link in chain)

    name = f"{key}: {spec.name}"
    statuses = [link.response.status_code for link in chain if isinstance(link, hub.HfHubHTTPError)]
    full = full_disk(error)
    if full:
        return RunError(f"{name} could not be fetched: {full}.\n  Free some space, or point HF_HOME at another disk.")
    missing = next((link for link in chain if isinstance(link, ImportError)), None)
    if missing:
        package = re.search(r"pip install ([\w.-]+)|No module named '(\w+)", str(missing))
        fix = f"Run pip install {package[1] or package[2]}." if package else first_line(missing)
        return InputError(f"{name} needs a package that is not installed.\n  {fix}")
    if os.path.isabs(spec.name) and caused_by(hub.HFValidationError, FileNotFoundError):
        lacks = "lacks a file that it needs" if os.path.isdir(spec.name) else "does not exist"
        return InputError(f"{name} {lacks}.\n  Give a folder with a config and weights.")
    if caused_by(hub.GatedRepoError):
        return InputError(f"{name} is gated.\n  Accept its terms on huggingface.co, then run `hf auth login`.")
    if caused_by(hub.RevisionNotFoundError):
        return InputError(f"{name} has no revision {spec.revision}.\n  Give one of its branches, tags or commits.")
    if caused_by(hub.HFValidationError, hub.RepositoryNotFoundError) or {401, 403, 404}.intersection(statuses):
        fix = "Check the spelling. For a private model, run `hf auth login`."
        return InputError(f"{name} is not a folder, nor a whole model that you can read on the Hub.\n  {fix}")
    refusal = status_behind(error)
    if refusal:
        return RunError(refusal.message(f"{name} could not be fetched: the Hub"))
    is_from_http_library = any(type(link).__module__.startswith("http") for link in chain)
    if is_from_http_library or caused_by(hub.LocalEntryNotFoundError, ConnectionError):
        fix = "Check the network and HF_HUB_OFFLINE, or give a local model folder."
        return RunError(f"{name} is not in the cache, and the Hub cannot be reached.\n  {fix}")
    if "trust_remote_code" in str(error):
        fix = f"Read that code, then set {key}.trust_remote_code to true."
        return InputError(f"{name} needs to run code of its own.\n  {fix}")
    if any(isinstance(link, OSError) and link.errno for link in chain):
        return RunError(f"{name} could not be loaded: {first_line(error)}\n  Check memory, disk and permissions.")
    return InputError(f"{name} could not be loaded: {first_line(error)}\n  Give a whole causal language model.")
