"""Finding the base model, and reading everything about it but its weights."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub
from huggingface_hub import hf_hub_download
from transformers import AddedToken, AutoConfig, AutoTokenizer, GenerationConfig

from ftcli.errors import FtcliError, InputError, RunError, causes, first_line
from ftcli.recipe.schema import BaseModel


@dataclass(frozen=True)
class Base:
    spec: BaseModel  # with the revision pinned to a commit, for a Hub model
    config: Any
    tokenizer: Any
    generation_config: Any
    new_token_ids: tuple[int, ...] = ()
    grown: bool = False  # `config` has a larger vocabulary than the checkpoint

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that the model already stops on."""
        ids = self.generation_config.eos_token_id
        ids = getattr(self.text_config, "eos_token_id", None) if ids is None else ids
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def hub_options(spec: BaseModel) -> dict[str, Any]:
    return {"revision": spec.revision, "trust_remote_code": spec.trust_remote_code}


def open_base(spec: BaseModel) -> Base:
    with explained(spec):
        if not os.path.isabs(spec.name):
            snapshot = Path(hf_hub_download(spec.name, "config.json", revision=spec.revision)).parent
            spec = spec.model_copy(update={"revision": snapshot.name})
        config = AutoConfig.from_pretrained(spec.name, **hub_options(spec))
        if config.is_encoder_decoder:
            raise InputError(f"base_model: {spec.name} is an encoder-decoder model.\n  Give a causal language model.")
        if getattr(config, "quantization_config", None):
            raise InputError(f"base_model: {spec.name} is quantised.\n  Give the unquantised checkpoint.")
        tokenizer = AutoTokenizer.from_pretrained(spec.name, **hub_options(spec))
        if not set(tokenizer.encode("Hello, world", add_special_tokens=False)) - set(tokenizer.all_special_ids):
            raise InputError(f"base_model: {spec.name} has no usable tokenizer.\n  Save one beside the model.")
        try:
            generation_config = GenerationConfig.from_pretrained(spec.name, revision=spec.revision or "main")
        except OSError:
            generation_config = GenerationConfig.from_model_config(config)
    return Base(spec, config, tokenizer, generation_config)


def with_tokens(base: Base, spellings: Sequence[str]) -> Base:
    """Adds special tokens to the tokenizer, and room for them to the config."""
    if not spellings:
        return base
    base.tokenizer.add_tokens([AddedToken(one, special=True, normalized=False) for one in spellings], True)
    ids = tuple(dict.fromkeys(base.tokenizer.convert_tokens_to_ids(list(spellings))))
    grown = max(ids) >= base.text_config.vocab_size
    if grown:
        base.text_config.vocab_size = len(base.tokenizer)
    return replace(base, new_token_ids=ids, grown=grown)


@contextmanager
def explained(spec: BaseModel) -> Iterator[None]:
    """Turns a failure to fetch or open the model into a cause and a fix."""
    try:
        yield
    except FtcliError:
        raise
    except Exception as error:  # loaders raise anything: their own types, and those of a model's custom code
        raise _explain(spec, error) from error


def _explain(spec: BaseModel, error: BaseException) -> FtcliError:
    chain = causes(error)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(link, kinds) for link in chain)

    name = f"base_model: {spec.name}"
    statuses = [link.response.status_code for link in chain if isinstance(link, hub.HfHubHTTPError)]
    if caused_by(hub.GatedRepoError):
        return InputError(f"{name} is gated.\n  Accept its terms on huggingface.co, then run `hf auth login`.")
    if caused_by(hub.RevisionNotFoundError):
        return InputError(f"{name} has no revision {spec.revision}.\n  Give one of its branches, tags or commits.")
    if caused_by(hub.HFValidationError, hub.RepositoryNotFoundError) or {401, 403, 404}.intersection(statuses):
        fix = "Check the spelling. For a private model, run `hf auth login`."
        return InputError(f"{name} is not a folder, nor a whole model that you can read on the Hub.\n  {fix}")
    transport = any(type(link).__module__.startswith("http") for link in chain)
    if transport or statuses or caused_by(hub.LocalEntryNotFoundError, ConnectionError):
        fix = "Check the network and HF_HUB_OFFLINE, or give a local model folder."
        return RunError(f"{name} is not in the cache, and the Hub cannot be reached.\n  {fix}")
    if "trust_remote_code" in str(error):
        fix = "Read that code, then set base_model.trust_remote_code to true."
        return InputError(f"{name} needs to run code of its own.\n  {fix}")
    if caused_by(MemoryError) or any(isinstance(link, OSError) and link.errno for link in chain):
        return RunError(f"{name} could not be loaded: {first_line(error)}\n  Check memory, disk and permissions.")
    return InputError(f"{name} could not be loaded: {first_line(error)}\n  Give a whole causal language model.")
