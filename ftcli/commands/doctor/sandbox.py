"""What a check has to work with: the device, the user's recipe, random models, and short runs on them."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ftcli.commands.doctor import random_models
from ftcli.commands.doctor.checks import SkippedError
from ftcli.commands.train import Outcome, train_on_rank
from ftcli.disk.cache import cache_root
from ftcli.engines.devices import choose_device
from ftcli.engines.joining import join
from ftcli.memory.device import device_capacity
from ftcli.model.precision import choose_precision
from ftcli.observer import Observer
from ftcli.recipe.load import load_recipe
from ftcli.recipe.models import Lora
from ftcli.recipe.schema import Device, Recipe
from ftcli.recipe.trainers import Precision
from ftcli.runs.resume import Request
from ftcli.training.stopping import StopRequest

USERS_CACHE = cache_root()  # before a run is given one of its own
_BYTES_TO_CHECK = 10  # for a parameter: an fp32 reference, the model itself, and a copy on the way


class Watch(Observer):
    """Keeps a run's warnings, and stops it after a step as a signal would."""

    def __init__(self, stop_after: int | None = None) -> None:
        self.warnings: list[str] = []
        self.stop = StopRequest()
        self._stop_after = stop_after

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def metrics(self, line: dict[str, Any], total_steps: int) -> None:
        if line["step"] == self._stop_after:
            self.stop.number = 15


@dataclass
class Sandbox:
    """One check's workplace: a scratch folder, the device, and ways to make a model and train it."""

    folder: Path  # shared by all the checks
    name: str  # of this one
    figures: dict[str, Any] = field(default_factory=dict)  # for the report

    @cached_property
    def recipe(self) -> Recipe | None:
        path = self.folder / "recipe.json"
        return Recipe.model_validate_json(path.read_bytes()) if path.exists() else None

    @property
    def asked_device(self) -> Device:
        return self.recipe.engine.device if self.recipe else Device.AUTO

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.asked_device)

    @property
    def precision(self) -> Precision:
        return choose_precision(self.recipe.trainer.precision if self.recipe else Precision.AUTO, self.device)

    @property
    def lora(self) -> Lora:
        """The recipe's, if it starts a new one."""
        return self.recipe.adapter if self.recipe and isinstance(self.recipe.adapter, Lora) else Lora()

    def tiny_model(self, seed: int = 0) -> dict[str, Any]:
        """As a recipe names it."""
        return self.model(f"tiny-{seed}", random_models.llama("tiny"), seed)

    def users_model(self) -> dict[str, Any]:
        """The recipe's architecture with few layers and a small vocabulary; without a recipe, the tiny model."""
        if not self.recipe:
            return self.tiny_model()
        return self.model("users", random_models.cut_down(self.recipe.base_model, random_models.SMALL_VOCABULARY))

    def model(self, name: str, config: Any, seed: int = 0) -> dict[str, Any]:
        """Saves a random model, unless an earlier check has."""
        trusted = bool(self.recipe and self.recipe.base_model.trust_remote_code)
        if not (folder := self.folder / "models" / name).exists():
            parameters = random_models.skeleton(config, trusted).num_parameters()
            if _BYTES_TO_CHECK * parameters > device_capacity(self.device):
                raise SkippedError(f"Even cut down, the model has {parameters / 1e9:.1f}B parameters: too many here.")
            unfinished = folder.with_suffix(".partial")
            random_models.save_random(config, unfinished, seed, self.device, trusted)
            random_models.byte_tokenizer().save_pretrained(unfinished)
            unfinished.rename(folder)
        return {"name": str(folder), "trust_remote_code": trusted}

    def write_recipe(self, rows: Sequence[dict[str, Any]], run: str = "run", **sections: Any) -> Path:
        """Two steps on all of `rows`, unless `sections` say otherwise."""
        (folder := self.folder / self.name).mkdir(exist_ok=True)
        os.environ["FTCLI_CACHE"] = str(self.folder / "cache")
        (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
        recipe: dict[str, Any] = {
            "data": {"train": "rows.jsonl", "shuffle": False},
            "trainer": {"batch_size": len(rows), "max_steps": 2, "precision": self.precision},
            "optimizer": {"schedule": "constant", "warmup": 0},
            "engine": {"device": self.device.type},
            "output_dir": run,
        }
        for name, section in sections.items():
            recipe[name] = recipe[name] | section if name in recipe else section
        recipe["base_model"] = recipe.get("base_model") or self.tiny_model()
        (path := folder / f"{run}.yaml").write_text(json.dumps(recipe), encoding="utf-8")
        return path

    def train(self, recipe_path: Path, watch: Watch | None = None) -> Outcome:
        """In this process."""
        recipe = load_recipe(recipe_path)
        watch = watch or Watch()
        with join(sharded=False, asked=recipe.engine.device) as ranks:
            return train_on_rank(recipe, Request(), ranks, watch.stop, watch)
