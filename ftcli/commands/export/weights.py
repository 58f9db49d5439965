"""Writes a run's model as a transformers or peft folder, then loads that again and compares it with the run's.

No model is ever whole in memory: see model/mapped.py.
"""

import gc
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub.errors import StrictDataclassFieldValidationError
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor

from ftcli.commands.export.heads import HeadProver
from ftcli.commands.export.logits import LogitReader, Logits, share_kept
from ftcli.commands.export.options import Options
from ftcli.commands.model_source import Model, open_model
from ftcli.disk.staging import files_in
from ftcli.errors import FtcliError, InputError, RunError, first_line
from ftcli.generation import vllm_lora
from ftcli.model.adapter import beyond_plain_lora, folded, lora_layers
from ftcli.model.base import ModelInfo, open_base
from ftcli.model.carrying import stored_tensors
from ftcli.model.compatibility import edited_json
from ftcli.model.compressed import require_storable
from ftcli.model.export import SHARD_BYTES, Exporter
from ftcli.model.loading import train_text_weights
from ftcli.model.mapped import load_mapped, widened
from ftcli.model.precision import DTYPES, precision_of
from ftcli.model.scratch import Scratch
from ftcli.model.structure import checkpointable_blocks
from ftcli.model.vision import trained_whole
from ftcli.observer import Observer
from ftcli.recipe.trainers import Precision
from ftcli.recipe.values import size_in_bytes
from ftcli.runs.card import loading_code

ENOUGH_KEPT = 0.9


class Saved(NamedTuple):
    """This says what was written, and how its logits compare with the run's."""

    dtype: Precision
    difference: float  # the largest between any of its logits and the run's
    kept: float | None  # the share of the tuning; None without the base model
    before: Logits | None  # the base model's, if that is still there
    tuned: Logits
    code: str  # that loads it
    adapts_embeddings: bool  # the embedding or the head has LoRA


@dataclass(frozen=True)
class WeightWriter:
    """Writes a run's weights to a folder, merged or as an adapter, and checks them."""

    model: Model
    options: Options
    template: str | None
    reader: LogitReader | HeadProver
    scratch: Scratch
    observer: Observer

    def save(self, folder: Path) -> Saved:
        """Writes the folder. Where --dtype auto would lose the tuning in half precision, it writes it again in fp32."""
        saved, losses = self._written(folder)
        if losses and self.options.dtype == Precision.AUTO:
            self.observer.note(f"{losses[0]}, so it is written in fp32")
            for name in files_in(folder):
                (folder / name).unlink()
            saved, losses = replace(self, options=replace(self.options, dtype=Precision.FP32))._written(folder)
        for loss in losses:
            self.observer.warn(f"{loss}; --dtype fp32 avoids that")
        return saved

    def _written(self, folder: Path) -> tuple[Saved, list[str]]:
        """Returns what was written, and what its type has lost. It raises if fp32 does not give the run's logits."""
        model = self.model
        if model.stored.checkpoint or model.recipe.adapter:
            loaded = self._load(model.base)
            before: Logits | None = self.reader.read(loaded)
        else:  # a whole model's folder has nothing left of what it started from
            before = self._before_training()
            loaded = self._load(model.base)
        if self.options.compressed_as:
            require_storable(loaded, self.options.compressed_as, "--quantize")
        adapter = None
        if self.options.merge:
            self.options.merge.apply(loaded, self.scratch)
        else:
            adapter = model.restore(loaded, self.scratch)
        model.warn_of_misread_base(loaded, self.observer.warn)
        tuned = self.reader.read(loaded)
        adapts_embeddings = vllm_lora.adapts_embeddings(loaded)
        write = self._write_adapter if self.options.adapter_only else self._write_merged
        code = loading_code(model.stored.recipe, write(loaded, adapter, folder))
        model.stored.require_unchanged()
        del loaded, adapter

        again = self._load_again(folder)
        found = self.reader.on_text(again)
        difference = float(torch.stack([(a - b).abs().max() for a, b in zip(found, tuned.text, strict=True)]).max())
        scale = max(1.0, float(tuned.text.max()), -float(tuned.text.min()))
        kept = None if before is None else share_kept(before.text, tuned.text, found)
        losses: list[str] = []
        saved = Saved(self.dtype, difference, kept, before, tuned, code, adapts_embeddings)
        if self.options.compressed_as not in (None, model.recipe.trainer.quantize_for):
            if kept is not None and not kept >= ENOUGH_KEPT:  # its rounding is meant, so fp32 would not help
                served = self.options.compressed_as
                fix = f"Check its scores, or train with trainer.quantize_for: {served}"
                self.observer.warn(f"In {served}, the export keeps only {kept:.0%} of the tuning. {fix}")
            return saved, losses
        # The comparisons are negated so that NaN fails them.
        if self.dtype == Precision.FP32 and not difference <= 1e-3 * scale:
            cause = f"The exported model's logits are {difference:.2g} from the run's, so it was not saved."
            raise RunError(f"{cause}\n  Load the run's model folder instead, as that folder's README shows.")
        if self.dtype != Precision.FP32 and kept is not None and kept < ENOUGH_KEPT:
            losses.append(f"In {self.dtype}, the export keeps only {kept:.0%} of the tuning")
        if not difference <= 0.1 * scale:
            losses.append(f"In {self.dtype}, the export's logits are up to {difference:.2g} from the run's")
        return saved, losses

    @property
    def dtype(self) -> Precision:
        """Returns the precision to write in. auto is the base model's, but fp32 for an adapter or a run in fp32."""
        if self.options.dtype != Precision.AUTO:
            return Precision(self.options.dtype)
        recipe = self.model.stored.recipe
        must_be_exact = recipe.trainer.quantize_for and not recipe.adapter  # every weight has trained, in fp32
        if self.options.compressed_as and not must_be_exact:  # its kernels compute in half precision
            return precision_of(self.model.base.config.dtype)
        is_on_grid = self.options.is_gguf and self.model.recipe.trainer.quantize_for
        if self.options.adapter_only or is_on_grid or self._trained_in == torch.float32:
            return Precision.FP32
        return precision_of(self.model.base.config.dtype)

    @property
    def _trained_in(self) -> torch.dtype:
        return DTYPES[self.model.stored.recipe.trainer.precision]

    def _load(self, base: ModelInfo, unpacked_to: torch.dtype | None = None) -> Any:
        gc.collect()  # an earlier model's files take up the disk until it is gone
        return load_mapped(base, unpacked_to or self._trained_in, self.scratch)

    def _load_again(self, folder: Path) -> Any:
        """Loads the export from `folder`, as stock transformers and peft do."""
        if self.options.adapter_only:
            return PeftModel.from_pretrained(self._load(self.model.base), folder).get_base_model()
        spec = self.model.base.spec.at(folder)
        return self._load(open_base(spec, self.model.base.head), torch.float32)

    def _before_training(self) -> Logits | None:
        """Returns the base model's logits. If it is gone, warns and returns None, as the export does not need it."""
        try:
            model = open_model(self.model.stored, tuned=False)
            loaded = self._load(model.base)
            model.restore(loaded, self.scratch)
        except FtcliError as error:
            self.observer.warn(f"How much of the tuning is kept cannot be measured: {first_line(error)}")
            return None
        return self.reader.read(loaded)

    def _exporter(self, loaded: Any, adapter: Any | None) -> Exporter:
        model = self.model
        processor = model.merger.images if model.stored.has_images else None
        dtype = DTYPES[self.dtype]
        compressed_as = self.options.compressed_as
        return Exporter(
            model.base,
            loaded,
            adapter,
            dtype,
            self.template,
            model.stop_ids,
            self._trained_in,
            rounds_to_nearest=bool(model.recipe.trainer.quantize_for),
            rounds_for=compressed_as or model.recipe.trainer.quantize_for,
            compresses=bool(compressed_as),
            processor=processor,
        )

    def _write_merged(self, loaded: Any, adapter: Any | None, folder: Path) -> Exporter:
        """Writes the whole model, with any adapter merged in, a block at a time."""
        unmerged = {name: lora_layers(block) for name, block in checkpointable_blocks(loaded).items()}
        if adapter:
            loaded = folded(adapter, later={layer for layers in unmerged.values() for layer in layers})
        else:
            for_images = trained_whole(loaded, self.model.stored.recipe.trainer.train_vision, has_adapter=False)
            train_text_weights(loaded, for_images)  # which tells the Exporter what to round with care
        if not self.model.base.head:
            self._name_the_stop_token(loaded)
        exporter = self._exporter(loaded, None)
        parts = self._merged_parts(loaded, unmerged)
        shard_bytes = size_in_bytes(self.options.shard_size) if self.options.shard_size else None
        exporter.save_streamed(parts, folder, shard_bytes or SHARD_BYTES, self.scratch)
        return exporter

    def _merged_parts(self, loaded: Any, unmerged: dict[str, list[Any]]) -> Iterator[dict[str, Tensor]]:
        """Yields the weights outside the blocks, and then each block's with its LoRA layers merged in."""
        inside = tuple(f"{name}." for name in unmerged)
        yield {name: tensor for name, tensor in loaded.state_dict().items() if not name.startswith(inside)}
        for done, (name, layers) in enumerate(unmerged.items()):
            self.observer.progress("Writing the weights", 0, done / len(unmerged))
            block = loaded.get_submodule(name)
            with widened(block, self.scratch), torch.no_grad():
                for layer in layers:
                    layer.merge()
                weights = block.state_dict(prefix=f"{name}.")
            yield weights
            weights.clear()
        self.observer.progress_done()

    def _name_the_stop_token(self, loaded: Any) -> None:
        """Puts the stop tokens in the model's config and tokenizer, since llama.cpp reads no generation config."""
        model = self.model
        config = loaded.config.get_text_config(decoder=True)
        try:
            config.eos_token_id = model.stop_ids
        except StrictDataclassFieldValidationError:  # this family has room for only one
            config.eos_token_id = model.stop_ids[0]
        if "eos_token" not in "".join(model.merger.renderer.templates):
            model.base.tokenizer.eos_token = model.merger.tokens.spelling(model.stop_ids[0])

    def _write_adapter(self, loaded: Any, adapter: Any, folder: Path) -> Exporter:
        """Writes the adapter alone as plain LoRA, which is all that servers apply."""
        _require_plain_lora(loaded, adapter.peft_config["default"], self.options)
        trained = {name: weight for name, weight in loaded.named_parameters() if weight.requires_grad}
        exporter = self._exporter(loaded, adapter)
        exporter.save(trained, folder)
        (folder / "README.md").unlink(missing_ok=True)  # peft's, which names the base model's folder
        if vllm_lora.has_renamed_experts(adapter.peft_config["default"], stored_tensors(self.model.base.spec)):
            _restore_expert_names(folder / "adapter_model.safetensors")
        with edited_json(folder / "adapter_config.json") as config:
            if config["use_rslora"]:  # llama.cpp would divide by r, and not by its root
                config |= {"use_rslora": False, "lora_alpha": config["lora_alpha"] * config["r"] ** 0.5}
            base_name = self.model.base.spec.name
            if os.path.isabs(base_name):  # the export may be published
                config["base_model_name_or_path"] = Path(base_name).name
        if self.model.base.spec.is_rounded:
            self.observer.warn(
                "The adapter was trained on a quantised base model. Only a merged export includes the quantised weights"
            )
        return exporter


def _restore_expert_names(path: Path) -> None:
    """Gives the experts' weights the checkpoint's names. vLLM skips any others, and peft reads both."""
    weights = load_file(path)
    renamed = {name.replace(".mlp.experts.", ".block_sparse_moe.experts."): weights[name].clone() for name in weights}
    save_file(renamed, path, {"format": "pt"})


def _require_plain_lora(model: Any, config: Any, options: Options) -> None:
    """Raises unless the adapter is plain LoRA. A server would refuse anything more, or silently leave it out."""
    family = model.config.model_type
    takes_embeddings = options.is_gguf or family in vllm_lora.ADAPTS_EMBEDDINGS
    extras = dict.fromkeys(beyond_plain_lora(config), True) | {
        "has other ranks or scales for some layers": config.rank_pattern or config.alpha_pattern,
        "is on stacked experts": config.target_parameters and options.is_gguf,
        "is on experts that have no fused gate": vllm_lora.has_unreadable_experts(config),
        f"is on the embedding or head of a {family} model": vllm_lora.adapts_embeddings(model) and not takes_embeddings,
    }
    server = "llama.cpp" if options.is_gguf else "vLLM"
    for what, applies in extras.items():
        if applies:
            cause = f"--adapter-only: this adapter {what}, which {server} cannot apply."
            raise InputError(f"{cause}\n  Leave the flag out, to export it merged.")
