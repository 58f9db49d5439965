"""Saves a plain transformers or PEFT folder, with the tokenizer, template and stop tokens that training used."""

import copy
import json
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ftcli.data.encode.image_processor import ImageProcessor
from ftcli.data.packing import runs_of
from ftcli.errors import RunError
from ftcli.model import carrying
from ftcli.model.adapter import merged
from ftcli.model.base import ModelInfo
from ftcli.model.carrying import INDEX, WEIGHTS
from ftcli.model.checkpoint import load_report
from ftcli.model.compatibility import write_for_older_transformers
from ftcli.model.compressed import compressed, write_settings
from ftcli.model.grids import Grid, grids_of
from ftcli.model.heads import Classifier, Embedder, write_embedder
from ftcli.model.scratch import Scratch, in_chunks
from ftcli.model.stochastic import round_stochastically
from ftcli.model.structure import is_bidirectional
from ftcli.model.vision import save_processor
from ftcli.recipe.trainers import ServedFormat

SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Exporter:
    """Saves a trained model or adapter in a folder that transformers or peft loads."""

    base: ModelInfo
    model: Any
    adapter: Any | None  # peft's wrapper around `model`
    dtype: torch.dtype
    template: str | None
    stop_ids: list[int]
    trained_in: torch.dtype
    rounds_to_nearest: bool = False  # as the model does when it computes, for a server that must agree with it
    rounds_for: ServedFormat | None = None  # a whole model's weights are put on this format's grid
    compresses: bool = False  # and are stored as its codes, for compressed-tensors
    processor: ImageProcessor | None = None  # if it was given images

    @property
    def saves_adapter(self) -> bool:
        """Returns whether the folder gets an adapter, and not a whole model.

        A model that writes no text is saved whole, since an adapter cannot carry the config of its head.
        """
        return self.adapter is not None and not self.base.head

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Writes the model or adapter with these `weights` to `folder`, with its config and tokenizer.

        `weights` are named as in the model's state dict; for an adapter, the trained ones are enough.
        The model's parameters that require a gradient are taken to have been trained.
        """
        if self.adapter is not None and not self.saves_adapter:
            model = merged(self.base, self.adapter, weights, self.trained_in)
            replace(self, model=model, adapter=None).save(model.state_dict(), folder)
            return
        weights = self._cast(weights)
        if self.adapter is not None:
            named = {f"base_model.model.{name}": tensor for name, tensor in weights.items()}
            self.adapter.save_pretrained(folder, state_dict=named, save_embedding_layers=False)
        else:
            self._save_whole(weights, folder)
        self._save_the_rest(folder)

    def save_streamed(
        self, parts: Iterable[dict[str, Tensor]], folder: Path, shard_bytes: int, scratch: Scratch
    ) -> None:
        """Writes a plain model to `folder`, from weights that come in parts, so that it is never whole in memory.

        A part is a block's weights, or all the others, as the state dict names them. Each part is rounded and copied to
        `scratch` before the next is asked for.
        """
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        tied = self.model.all_tied_weights_keys.items()
        left_out = {name for name, source in tied if parameters.get(name) is parameters.get(source)}
        left_out |= set(self.model._keys_to_ignore_on_save or ())

        def rounded(part: dict[str, Tensor]) -> dict[str, Tensor]:
            names = (name for name in part if name not in left_out)
            return {name: scratch.copy(self._cast_weight(name, part[name], parameters)) for name in names}

        def stored(part: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
            on_grid = {name: part.pop(name) for name in list(part) if self.compresses and name in self.grids}
            yield from _as_stored(self.model, rounded(part), scratch)
            if on_grid:
                grid = self.grids[next(iter(on_grid))]
                for name, matrix in revert_weight_conversion(self.model, on_grid).items():
                    _require_finite(name, matrix)
                    for part_name, tensor in compressed(name, matrix, grid, self.dtype).items():
                        yield part_name, scratch.copy(tensor)

        self._save_whole({}, folder)  # only the config
        write_shards(self.model, chain.from_iterable(map(stored, parts)), folder, shard_bytes)
        self._save_the_rest(folder)
        if self.compresses:
            write_settings(self.model, self.grids, folder)

    def _save_the_rest(self, folder: Path) -> None:
        """Writes all but the model's weights and config: carried tensors, stop tokens, tokenizer and processor."""
        head = self.base.head
        if self.adapter is None and not head:
            carrying.add_tensors(load_report(self.model).carried_tensors(self.dtype), folder)
        if not head:
            self._save_generation_config(folder)
        if isinstance(head, Embedder):
            write_embedder(head, self.base.text_config.hidden_size, folder)
        tokenizer = copy.copy(self.base.tokenizer)
        has_template = isinstance(tokenizer.chat_template, dict) and self.template in tokenizer.chat_template.values()
        if not has_template:  # several named templates are kept, if training used one of them
            tokenizer.chat_template = self.template
        tokenizer.save_pretrained(folder)
        write_for_older_transformers(folder, tokenizer)
        if self.processor:
            save_processor(self.base.spec, self.processor.size_setting, folder)
        if self.adapter is None:
            carrying.copy_files(self.base.spec, folder)

    def _cast(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the weights on the CPU, in the type that they are saved in."""
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        # Tied weights must stay one tensor, which is how transformers knows to write them once.
        done: dict[tuple[int, torch.Size], Tensor] = {}
        result = {}
        for name, tensor in weights.items():
            key = (tensor.data_ptr(), tensor.shape)
            if key not in done:
                done[key] = self._cast_weight(name, tensor, parameters)
            result[name] = done[key]
        return result

    def _cast_weight(self, name: str, tensor: Tensor, parameters: dict[str, Tensor]) -> Tensor:
        tensor = tensor.detach().cpu()
        grid = self.grids.get(name)
        if grid:
            return self._rounded(name, grid.rounded(tensor), trained=False)
        fp32_modules = getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()
        stays_fp32 = any(module in name for module in fp32_modules) or _ending(name) in self._stored_in_fp32
        if stays_fp32 or name not in parameters or not tensor.is_floating_point():
            return tensor
        return self._rounded(name, tensor, parameters[name].requires_grad)

    @cached_property
    def grids(self) -> dict[str, Grid]:
        """Returns the grid of each weight that `rounds_for` rounds, by name. An adapter is saved unrounded."""
        if not self.rounds_for or self.adapter is not None:
            return {}
        grids = grids_of(self.model, self.rounds_for)
        parameters = self.model.named_parameters(remove_duplicate=False)
        return {name: grids[weight] for name, weight in parameters if weight in grids}

    @cached_property
    def _stored_in_fp32(self) -> Collection[str]:
        """Returns the `_ending` of each weight that a half-precision base checkpoint keeps in fp32.

        A model that is saved in the checkpoint's type keeps them in fp32 too.
        """
        if self.adapter is not None or self.dtype != self.base.config.dtype or self.dtype == torch.float32:
            return ()
        stored = carrying.stored_tensors(self.base.spec)
        if not any(kind in ("BF16", "F16") for _, kind in stored.values()):
            return ()
        return {_ending(name) for name, (_, kind) in stored.items() if kind == "F32"}

    def _rounded(self, name: str, tensor: Tensor, trained: bool) -> Tensor:
        """Returns a weight in the saved type, rounded stochastically if it was trained. It must stay finite."""
        if trained and not self.rounds_to_nearest and self.dtype.itemsize < tensor.itemsize:
            tensor = round_stochastically(tensor, self.dtype, seed=zlib.crc32(name.encode()))
        tensor = tensor.to(self.dtype)
        _require_finite(name, tensor)
        return tensor

    def _save_whole(self, weights: dict[str, Tensor], folder: Path) -> None:
        if not self.base.head:
            self.model.generation_config = type(self.model.generation_config)()  # ours is written afterwards
        self.model.save_pretrained(folder, state_dict=weights, max_shard_size=SHARD_BYTES)
        config = copy.deepcopy(self.model.config)  # which now names the dtype in memory, not that of `weights`
        for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
            if part is not None:
                part.dtype = self.dtype
        head = self.base.head
        if head and not is_bidirectional(config):
            config.get_text_config().pad_token_id = self.base.tokenizer.pad_token_id
        if isinstance(head, Classifier) and head.ranks_passages:  # so that CrossEncoder gives the scores as they are
            config.sentence_transformers = {"activation_fn": "torch.nn.modules.linear.Identity"}
        config.save_pretrained(folder)

    def _save_generation_config(self, folder: Path) -> None:
        config = copy.deepcopy(self.base.generation_config)
        config.eos_token_id = list(dict.fromkeys([*self.stop_ids, *self.base.stop_ids]))
        config._from_model_config = False
        # Not save_pretrained, which refuses settings that published models do ship, such as top_p without sampling.
        config.to_json_file(folder / "generation_config.json")


def _require_finite(name: str, tensor: Tensor) -> None:
    if not all(chunk.isfinite().all() for chunk in in_chunks(tensor)):
        fix = "Lower optimizer.learning_rate, or set trainer.save_dtype to bf16 or fp32."
        raise RunError(f"{name} is not finite as {tensor.dtype}, so the model was not saved.\n  {fix}")


def _ending(name: str) -> str:
    """Returns the last three parts of a weight's name. Checkpoints and models differ in how their names begin."""
    return ".".join(name.split(".")[-3:])


def write_shards(model: Any, tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> None:
    """Writes weights to `folder` as safetensors files of about `shard_bytes`, with an index if there are several.

    No two weights may share storage.
    """
    shards: dict[Path, list[str]] = {}
    total = 0
    for shard in map(dict, runs_of(tensors, lambda item: item[1].nbytes, shard_bytes)):
        path = folder / f"shard-{len(shards)}"  # its final name holds the number of shards, which is not yet known
        save_file(shard, path, {"format": "pt"})
        shards[path] = list(shard)
        total += sum(tensor.nbytes for tensor in shard.values())

    weight_map: dict[str, str] = {}
    for number, (path, names) in enumerate(shards.items(), 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        path.rename(folder / name)
        weight_map |= dict.fromkeys(names, name)
    if len(shards) > 1:
        index = {"metadata": {"total_parameters": model.num_parameters(), "total_size": total}}
        text = json.dumps(index | {"weight_map": weight_map}, indent=2, sort_keys=True)
        (folder / INDEX).write_text(text + "\n", encoding="utf-8")


def _as_stored(model: Any, part: dict[str, Tensor], scratch: Scratch) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights with the names and shapes of the base checkpoint, which are those that servers read."""
    given = set(part.values())
    for name, tensor in revert_weight_conversion(model, part).items():
        if tensor not in given:  # the conversion made it, in memory or as a view
            tensor = scratch.copy(tensor)
        yield name, tensor
