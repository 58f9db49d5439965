"""A run's model as one plain transformers folder, which is then loaded again and compared with the run's own."""

import gc
import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from ftcli.errors import InputError, RunError, first_line, listing
from ftcli.model.adapter import folded, load_in_fp32
from ftcli.model.base import open_base
from ftcli.model.export import Exporter
from ftcli.model.loading import load_model
from ftcli.model.precision import DTYPES, precision_of
from ftcli.model.probe import PROBE_TEXT
from ftcli.observer import Observer
from ftcli.recipe.models import BaseModel
from ftcli.recipe.trainers import Precision
from ftcli.results import Exported
from ftcli.run import files
from ftcli.run.card import model_card
from ftcli.run.folder import owner_of
from ftcli.run.history import History
from ftcli.use.models import Model, open_model
from ftcli.use.stored import Stored

_MODEL_FILE = re.compile(
    r"README\.md|\w*config\.json|model[-\w]*\.safetensors(\.index\.json)?|chat_template\.jinja"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|merges)\.(json|txt|model)|additional_chat_templates"
    r"|(modeling|configuration|tokenization)_\w+\.py"
)


def export(stored: Stored, output: Path, asked: str, overwrite: bool, observer: Observer) -> Exported:
    if asked not in list(Precision):
        raise InputError(f"--dtype: {asked} is not a type.\n  Write one of {', '.join(Precision)}.")
    dtype = Precision(asked)
    _check_output(stored, output, overwrite)
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # see ranks.join
    model, trained_in = open_model(stored), stored.recipe.trainer.precision
    if dtype == Precision.AUTO:
        dtype = Precision.FP32 if trained_in == Precision.FP32 else precision_of(model.base.config.dtype)
    ids = torch.tensor([[*model.merger.tokens.leading_ids, *model.merger.tokens.encode(PROBE_TEXT)]])
    ids = torch.cat([ids, torch.tensor([[*model.base.new_token_ids, model.stop_ids[0]]])], 1)
    try:
        output.resolve().parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(output.resolve(), foreign=not owner_of(output)) as partial:
            partial.mkdir()
            expected = _write(model, partial, DTYPES[dtype], ids)
            gc.collect()
            spec = BaseModel(name=str(partial.absolute()), trust_remote_code=model.base.spec.trust_remote_code)
            found = _logits(load_model(open_base(spec, stored.scores), torch.float32), ids)
            difference = _judged(found, expected, dtype, observer)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {output}: {first_line(error)}.\n  Free some space, or choose another.") from error
    return {"folder": str(output), "step": stored.step, "dtype": dtype.value, "difference": difference}


def _check_output(stored: Stored, output: Path, overwrite: bool) -> None:
    """Even --overwrite replaces only an earlier export, and only if nothing has been put beside it."""
    target, owner = output.resolve(), owner_of(output)
    needed = [stored.folder.path, *(Path(name) for name in stored.recipe.models().values() if os.path.isabs(name))]
    if any(path.resolve().is_relative_to(target) for path in needed) or (owner and target != owner.export.resolve()):
        raise InputError(f"--output: a run needs {output}.\n  Choose another folder.")
    if target == Path.cwd():
        raise InputError("--output: the working directory cannot be replaced.\n  Name a new folder.")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    card = target / "README.md"
    if not ((target / "config.json").is_file() and card.is_file() and b"trained with ftcli" in card.read_bytes()):
        raise InputError(f"--output: {output} exists, and is not a model that ftcli wrote.\n  Choose another folder.")
    if others := sorted(name for name in os.listdir(target) if not _MODEL_FILE.fullmatch(name)):
        raise InputError(f"--output: {output} also holds {listing(others)}.\n  Move that away, or choose another.")
    if not overwrite:
        raise InputError(f"{output} exists.\n  Pass --overwrite, or choose another folder with --output.")


def _write(model: Model, folder: Path, dtype: torch.dtype, ids: Tensor) -> Tensor:
    """Returns the logits from before the adapter was merged."""
    stored, trained_in = model.stored, DTYPES[model.stored.recipe.trainer.precision]
    loaded = load_in_fp32(model.base, trained_in)
    adapter = model.restore(loaded)
    expected = _logits(loaded, ids)
    loaded, template = folded(adapter) if adapter else loaded, model.merger.renderer.template
    if not stored.scores:  # llama.cpp reads no generation config
        loaded.config.get_text_config(decoder=True).eos_token_id = model.stop_ids
        if "eos_token" not in "".join(model.merger.renderer.templates):
            model.base.tokenizer.eos_token = model.merger.tokens.spelling(model.stop_ids[0])
    exporter = Exporter(model.base, loaded, None, dtype, template, model.stop_ids, trained_in)
    exporter.save(loaded.state_dict(), folder)
    card = model_card(stored.recipe, exporter, History(stored.recipe.trainer, stored.folder.metrics()), stored.step)
    (folder / "README.md").write_text(card, encoding="utf-8")
    return expected


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    if model.get_output_embeddings() is None:  # a reward at every position, whatever counts as padding
        return torch.as_tensor(model.score(model.eval().base_model(input_ids=ids)[0]))
    return torch.as_tensor(model.eval()(input_ids=ids, use_cache=False).logits)


def _judged(found: Tensor, expected: Tensor, dtype: Precision, observer: Observer) -> float:
    difference, scale = float((found - expected).abs().max()), max(1.0, float(expected.abs().max()))
    if dtype == Precision.FP32 and not difference <= 1e-3 * scale:
        cause = f"The merged model's logits are {difference:.2g} from the run's, so it was not saved."
        raise RunError(f"{cause}\n  Use the run's own model folder, as its README shows.")
    if not difference <= 0.1 * scale:
        observer.warn(f"In {dtype}, logits are up to {difference:.2g} from the run's; --dtype fp32 keeps them")
    return difference
