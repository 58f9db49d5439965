"""Writes a run's final model/ folder: the weights, gathered from the engine, with the tokenizer and a model card."""

from collections import deque
from dataclasses import dataclass

from ftcli.disk.kinds import Kind
from ftcli.disk.manifest import manifest_of, writing_folder
from ftcli.engines.base import Engine
from ftcli.errors import listing
from ftcli.model.export import SHARD_BYTES, Exporter
from ftcli.model.scratch import Scratch
from ftcli.recipe.schema import Recipe
from ftcli.runs.card import model_card
from ftcli.runs.evaluations import training_table
from ftcli.runs.folder import RunFolder
from ftcli.runs.history import History
from ftcli.runs.state import RunState

_SMALLEST_FILE_BYTES = 1 << 28


@dataclass(frozen=True)
class ModelSaver:
    """Saves the engine's present weights as the run's model."""

    recipe: Recipe
    folder: RunFolder
    engine: Engine
    exporter: Exporter

    def save(self, state: RunState, history: History, step: int) -> None:
        """Writes model/ on the first rank. Every rank must call it, since sharded weights are gathered."""
        engine = self.engine
        has_adapter = self.exporter.adapter is not None
        # A sharded model may be too large for the first rank to hold whole.
        is_by_layer = engine.lockstep and engine.ranks.size > 1 and not has_adapter
        weights = engine.weights_by_layer() if is_by_layer else iter([engine.weights(trained_only=has_adapter)])
        if engine.ranks.first:
            with self.folder.writing(), writing_folder(self.folder.model, Kind.MODEL, step) as partial:
                if is_by_layer:
                    self.exporter.save_streamed(weights, partial, self._file_bytes(state.parameters), Scratch(partial))
                else:
                    self.exporter.save(next(weights), partial)
                card = model_card(self.recipe, self.exporter, training_table(state, history, step), step, state.drift)
                (partial / "README.md").write_text(card, encoding="utf-8")
            self._warn_of_outdated_files()
        # Each layer is gathered as it is asked for, so the other ranks must go through them too.
        deque(weights, maxlen=0)

    def _file_bytes(self, parameters: int) -> int:
        """Returns the size limit of a weights file. The first rank holds a file whole, so it is a rank's share."""
        share = parameters * self.exporter.dtype.itemsize // self.engine.ranks.size
        return min(SHARD_BYTES, max(_SMALLEST_FILE_BYTES, share))

    def _warn_of_outdated_files(self) -> None:
        if manifest_of(self.folder.export, Kind.EXPORT).files:
            self.folder.warn(f"{self.folder.export} has earlier weights. Update it with `ftcli export --overwrite`")
        users_files = self.folder.model_manifest().foreign()
        if users_files:
            self.folder.warn(f"{self.folder.model} has new weights, and still holds your {listing(users_files, 4)}")
