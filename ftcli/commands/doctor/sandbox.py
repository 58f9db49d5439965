"""Gives a check what it works with: the device, the user's recipe, random models, and short runs on them."""

import json
import os
import signal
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
            self.stop.number = signal.SIGTERM.value


@dataclass
class Sandbox:
    """Gives one check a scratch folder, the device, and ways to make a model and train it."""

    folder: Path  # shared by all the checks
    name: str  # of this check
    figures: dict[str, Any] = field(default_factory=dict)  # for the report

    @cached_property
    def recipe(self) -> Recipe | None:
        """Returns the recipe that the user gave to doctor, if any."""
        path = self.folder / "recipe.json"
        if path.exists():
            return Recipe.model_validate_json(path.read_bytes())
        return None

    @property
    def requested_device(self) -> Device:
        if self.recipe:
            return self.recipe.engine.device
        return Device.AUTO

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.requested_device)

    @property
    def precision(self) -> Precision:
        if self.recipe:
            return choose_precision(self.recipe.trainer.precision, self.device)
        return choose_precision(Precision.AUTO, self.device)

    @property
    def lora(self) -> Lora:
        """Returns the recipe's LoRA options if it starts a new adapter, and otherwise the defaults."""
        if self.recipe and isinstance(self.recipe.adapter, Lora):
            return self.recipe.adapter
        return Lora()

    def tiny_model(self, seed: int = 0) -> dict[str, Any]:
        """Saves a tiny random Llama, and returns the `base_model` section that names it."""
        return self.model(f"tiny-{seed}", random_models.llama("tiny"), seed)

    def users_model(self) -> dict[str, Any]:
        """Saves a random model of the recipe's architecture, and returns the `base_model` section that names it.

        It has few layers and a small vocabulary. Without a recipe, it is the tiny model.
        """
        if not self.recipe:
            return self.tiny_model()
        return self.model("users", random_models.cut_down(self.recipe.base_model, random_models.SMALL_VOCABULARY))

    def model(self, name: str, config: Any, seed: int = 0) -> dict[str, Any]:
        """Saves a random model unless an earlier check has, and returns the `base_model` section that names it."""
        trusted = bool(self.recipe and self.recipe.base_model.trust_remote_code)
        folder = self.folder / "models" / name
        if not folder.exists():
            parameters = random_models.skeleton(config, trusted).num_parameters()
            if _BYTES_TO_CHECK * parameters > device_capacity(self.device):
                raise SkippedError(f"Even cut down, the model is too large to check: {parameters / 1e9:.1f}B weights.")
            unfinished = folder.with_suffix(".partial")
            random_models.save_random(config, unfinished, seed, self.device, trusted)
            random_models.byte_tokenizer().save_pretrained(unfinished)
            unfinished.rename(folder)
        return {"name": str(folder), "trust_remote_code": trusted}

    def write_recipe(self, rows: Sequence[dict[str, Any]], run: str = "run", **sections: Any) -> Path:
        """Writes the rows and a recipe that trains on them, and returns the recipe's path. `run` names its output.

        The recipe takes two steps on all the rows with the tiny model. `sections` are merged over that.
        """
        folder = self.folder / self.name
        folder.mkdir(exist_ok=True)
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
            if name in recipe:
                recipe[name] |= section
            else:
                recipe[name] = section
        recipe["base_model"] = recipe.get("base_model") or self.tiny_model()
        path = folder / f"{run}.yaml"
        path.write_text(json.dumps(recipe), encoding="utf-8")
        return path

    def train(self, recipe_path: Path, watch: Watch | None = None) -> Outcome:
        """Trains the recipe in this process, on one rank."""
        recipe = load_recipe(recipe_path)
        watch = watch or Watch()
        with join(sharded=False, asked=recipe.engine.device) as ranks:
            return train_on_rank(recipe, Request(), ranks, watch.stop, watch)
