"""Saving a plain transformers or PEFT folder, with the tokenizer, template and stop tokens that training used."""

import copy
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils.hub import cached_file

from ftcli.errors import RunError
from ftcli.model.adapter import merged
from ftcli.model.base import Base

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class Exporter:
    base: Base
    model: Any
    adapter: Any | None  # peft's wrapper around `model`
    dtype: torch.dtype
    template: str | None
    stop_ids: list[int]
    trained_in: torch.dtype

    @property
    def saves_adapter(self) -> bool:
        """A reward model is saved whole: an adapter cannot carry the config that makes transformers read it rightly."""
        return self.adapter is not None and not self.base.scalar

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        """`weights` are named as in the model's state dict; for an adapter, the trained ones are enough."""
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
        if not self.base.scalar:
            self._save_generation_config(folder)
        tokenizer = copy.copy(self.base.tokenizer)
        if not isinstance(tokenizer.chat_template, dict) or self.template not in tokenizer.chat_template.values():
            tokenizer.chat_template = self.template
        tokenizer.save_pretrained(folder)

    def _cast(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Tied weights stay one tensor, which is how transformers knows to write them once."""
        exact = getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()
        parameters = {name for name, _ in self.model.named_parameters(remove_duplicate=False)}
        done: dict[tuple[int, torch.Size], Tensor] = {}
        result = {}
        for name, tensor in weights.items():
            key = (tensor.data_ptr(), tensor.shape)
            if key not in done:
                convert = name in parameters and tensor.is_floating_point() and not any(part in name for part in exact)
                done[key] = tensor.detach().to("cpu", self.dtype if convert else tensor.dtype)
                if convert and not done[key].isfinite().all():
                    fix = "Lower optimizer.learning_rate, or set trainer.save_dtype to bf16 or fp32."
                    raise RunError(f"{name} is not finite as {self.dtype}, so the model was not saved.\n  {fix}")
            result[name] = done[key]
        return result

    def _save_whole(self, weights: dict[str, Tensor], folder: Path) -> None:
        if not self.base.scalar:
            self.model.generation_config = type(self.model.generation_config)()  # ours is written afterwards
        self.model.save_pretrained(folder, state_dict=weights)
        config = copy.deepcopy(self.model.config)  # which now names the dtype in memory, not that of `weights`
        for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
            if part is not None:
                part.dtype = self.dtype
        if self.base.scalar:
            config.get_text_config().pad_token_id = self.base.tokenizer.pad_token_id
        config.save_pretrained(folder)
        for name in _PROCESSOR_FILES if self.base.text_config is not self.base.config else ():
            spec = self.base.spec
            found = cached_file(spec.name, name, revision=spec.revision, _raise_exceptions_for_missing_entries=False)
            if found and os.path.isfile(found):
                shutil.copyfile(found, folder / name)

    def _save_generation_config(self, folder: Path) -> None:
        config = copy.deepcopy(self.base.generation_config)
        config.eos_token_id = list(dict.fromkeys([*self.stop_ids, *self.base.stop_ids]))
        config._from_model_config = False
        # Not save_pretrained, which refuses settings that published models do ship, such as top_p without sampling.
        config.to_json_file(folder / "generation_config.json")
