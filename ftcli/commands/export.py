"""A run's model as one plain transformers folder, which is then loaded again and compared with the run's own."""

import gc
import os
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassFieldValidationError
from safetensors import SafetensorError
from torch import Tensor

from ftcli.commands.trained import Model, Stored, open_model
from ftcli.disk.manifest import manifest_of, writing_folder
from ftcli.disk.recognising import MANIFEST, Kind
from ftcli.disk.staging import files_in
from ftcli.errors import FtcliError, InputError, RunError, first_line, listing
from ftcli.model.adapter import folded, load_in_fp32
from ftcli.model.base import open_base
from ftcli.model.export import Exporter
from ftcli.model.loading import load_model, train_text_weights
from ftcli.model.positions import context_length
from ftcli.model.precision import DTYPES, precision_of
from ftcli.observer import Observer
from ftcli.recipe.models import BaseModel
from ftcli.recipe.trainers import Precision
from ftcli.results import Exported
from ftcli.runs.card import model_card
from ftcli.runs.folder import owner_of
from ftcli.runs.history import History

_ENOUGH_KEPT = 0.9
# Rounding moves each token's logits at random, so it takes a few hundred tokens to see how much tuning is left.
_PROBE_TEXT = """The harbour office opens at seven. By then the night ferry has tied up, and its crew are hosing salt
from the deck. Could you tell me when the next boat leaves for the islands? Certainly: at 9:40, if the fog lifts.
I am sorry, but your card was declined, so please try another way to pay. Thanks, that worked!

A baker sells 48 rolls before noon and half as many after. At $0.75 each, she takes (48 + 24) * 0.75 = $54.

def median(values):
    ordered = sorted(values)
    return ordered[len(ordered) // 2]

{"city": "Lisbon", "rain": false, "degrees": 21}

Leaves turn yellow in autumn as the tree takes back their chlorophyll. Il pleut depuis mardi, mais demain sera beau.
No, that is wrong: Canberra, and not Sydney, is the capital of Australia. Here is a short summary of both drafts."""


def export_model(stored: Stored, output: Path, asked: str, overwrite: bool, observer: Observer) -> Exported:
    """Merges any adapter, saves the model in the type that is `asked`, and measures how much tuning it kept."""
    if asked not in list(Precision):
        raise InputError(f"--dtype: {asked} is not a type.\n  Write one of {', '.join(Precision)}.")
    dtype = Precision(asked)
    _check_output(stored, output, overwrite)
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # see ranks.join
    model = open_model(stored)
    trained_in = stored.recipe.trainer.precision
    if dtype == Precision.AUTO:
        dtype = Precision.FP32 if trained_in == Precision.FP32 else precision_of(model.base.config.dtype)
    ids = _probe(model)
    # A whole model's folder has nothing left of what it started from.
    is_whole = not (stored.checkpoint or model.recipe.adapter)
    before = _before_training(stored, ids, observer) if is_whole else None
    try:
        with writing_folder(output.resolve(), Kind.EXPORT, stored.step) as partial:
            unadapted, expected = _write(model, partial, DTYPES[dtype], ids)
            stored.require_unchanged()
            gc.collect()
            spec = BaseModel(name=str(partial), trust_remote_code=model.base.spec.trust_remote_code)
            found = _logits(load_model(open_base(spec, stored.scores), torch.float32), ids)
            difference = _checked_difference(found, expected, dtype, observer)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {output}: {first_line(error)}.\n  Free some space, or choose another.") from error
    before = before if is_whole else unadapted
    kept = None if before is None else share_kept(before, expected, found)
    if kept is not None and kept < _ENOUGH_KEPT:
        observer.warn(f"In {dtype}, the export keeps only {kept:.0%} of the tuning; --dtype fp32 keeps all of it")
    return {"folder": str(output), "step": stored.step, "dtype": dtype.value, "difference": difference, "kept": kept}


def share_kept(before: Tensor, trained: Tensor, exported: Tensor) -> float:
    """The export's change in log-probabilities from the base, projected on the run's own. Rewards count as they are."""
    kept = whole = 0.0
    for logits in zip(before[0], trained[0], exported[0], strict=True):  # a token at a time, since fp64 is large
        start, *ends = (one.double().log_softmax(-1) if len(one) > 1 else one.double() for one in logits)
        tuning, in_export = (end - start for end in ends)
        kept += float(in_export @ tuning)
        whole += float(tuning @ tuning)
    return kept / whole if whole else 1.0


def _probe(model: Model) -> Tensor:
    """Plain text, then a conversation in the run's format, then the tokens whose rows may be new."""
    tokens = model.merger.tokens
    renderer = model.merger.renderer
    text = [*tokens.leading_ids, *tokens.encode(_PROBE_TEXT), *tokens.encode(renderer.sample)[-64:]]
    known = [token for token in text if token < model.base.text_config.vocab_size]
    ids = [*known, *model.base.new_token_ids, model.stop_ids[0]]
    return torch.tensor([ids[-(context_length(model.base.text_config) or 0) :]])


def _before_training(stored: Stored, ids: Tensor, observer: Observer) -> Tensor | None:
    """The base model's logits. The export does not need that model, so it goes on without."""
    try:
        model = open_model(stored, tuned=False)
        model.restore(loaded := load_in_fp32(model.base, DTYPES[stored.recipe.trainer.precision]))
    except FtcliError as error:
        observer.warn(f"How much of the tuning is kept cannot be measured: {first_line(error)}")
        return None
    return _logits(loaded, ids)


def _check_output(stored: Stored, output: Path, overwrite: bool) -> None:
    """Even --overwrite replaces only an earlier export, and only if nothing has been put beside it."""
    target = output.resolve()
    owner = owner_of(output)
    needed = [stored.folder.path, *(Path(name) for name in stored.recipe.models().values() if os.path.isabs(name))]
    if any(path.resolve().is_relative_to(target) for path in needed) or (owner and target != owner.export.resolve()):
        raise InputError(f"--output: a run needs {output}.\n  Choose another folder.")
    if target == Path.cwd():
        raise InputError("--output: the working directory cannot be replaced.\n  Name a new folder.")
    if not target.exists() or (target.is_dir() and not set(files_in(target)) - {MANIFEST}):
        return
    if not (earlier := manifest_of(target, Kind.EXPORT)).files:
        raise InputError(f"--output: {output} exists, and is not an earlier export.\n  Choose another folder.")
    if others := earlier.foreign():
        cause = f"--output: {output} also holds {listing(others)}, which ftcli did not write, or which has changed."
        raise InputError(f"{cause}\n  Move that away, or choose another folder.")
    if not overwrite:
        raise InputError(f"{output} exists.\n  Pass --overwrite, or choose another folder with --output.")


def _write(model: Model, folder: Path, dtype: torch.dtype, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the logits of the model as it is loaded, and then with any adapter or checkpoint, before merging."""
    stored = model.stored
    trained_in = DTYPES[model.stored.recipe.trainer.precision]
    loaded = load_in_fp32(model.base, trained_in)
    unadapted = _logits(loaded, ids)
    adapter = model.restore(loaded)
    expected = _logits(loaded, ids)
    if not adapter:
        train_text_weights(loaded)  # which tells the Exporter what to round with care
    loaded = folded(adapter) if adapter else loaded
    template = model.merger.renderer.template
    if not stored.scores:  # llama.cpp reads no generation config
        config = loaded.config.get_text_config(decoder=True)
        try:
            config.eos_token_id = model.stop_ids
        except StrictDataclassFieldValidationError:  # this family has room for only one
            config.eos_token_id = model.stop_ids[0]
        if "eos_token" not in "".join(model.merger.renderer.templates):
            model.base.tokenizer.eos_token = model.merger.tokens.spelling(model.stop_ids[0])
    exporter = Exporter(model.base, loaded, None, dtype, template, model.stop_ids, trained_in)
    exporter.save(loaded.state_dict(), folder)
    card = model_card(stored.recipe, exporter, History(stored.recipe.trainer, stored.folder.metrics()), stored.step)
    (folder / "README.md").write_text(card, encoding="utf-8")
    return unadapted, expected


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    if model.get_output_embeddings() is None:  # a reward at every position, whatever counts as padding
        return torch.as_tensor(model.score(model.eval().base_model(input_ids=ids)[0]))
    return torch.as_tensor(model.eval()(input_ids=ids, use_cache=False).logits)


def _checked_difference(found: Tensor, expected: Tensor, dtype: Precision, observer: Observer) -> float:
    difference = float((found - expected).abs().max())
    scale = max(1.0, float(expected.abs().max()))
    if dtype == Precision.FP32 and not difference <= 1e-3 * scale:
        cause = f"The merged model's logits are {difference:.2g} from the run's, so it was not saved."
        raise RunError(f"{cause}\n  Use the run's own model folder, as its README shows.")
    if not difference <= 0.1 * scale:
        observer.warn(f"In {dtype}, logits are up to {difference:.2g} from the run's; --dtype fp32 keeps them")
    return difference
