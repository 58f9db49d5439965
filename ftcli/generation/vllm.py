"""Sampling through a vLLM server, which is sent the policy's weights after each update and checked to have them.

Every rank plays its own share of the episodes, in a thread that makes no collective call. So training can go on
meanwhile. The first rank alone sends weights.
"""

import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError
from torch import Tensor

from ftcli.data.example import Example, TokenSequence
from ftcli.errors import RunError, first_line
from ftcli.forward.head.chunks import Readout
from ftcli.generation.episodes import Episodes
from ftcli.generation.types import Episode, Prompt, SamplingParams
from ftcli.generation.vllm_client import VllmClient
from ftcli.generation.weight_check import Reading, WeightCheck
from ftcli.recipe.sampling import Sampling
from ftcli.training.runner import ModelRunner

T = TypeVar("T")


@dataclass
class VllmGenerator:
    """The TextGenerator for vLLM."""

    client: VllmClient
    runner: ModelRunner
    probe: list[int]  # the text that the weights are checked on
    weights: Callable[[], dict[str, Tensor]]  # gathers what is to be sent on the first rank
    save: Callable[[dict[str, Tensor], Path], None]
    folder: Path  # which the server can read, and whose name no other run has
    base_model: str  # the server's name for it
    has_adapter: bool
    check: WeightCheck
    gap: float = 0.0
    _step: int | None = None  # whose weights the server has
    _expected: Any = None  # the policy's log-probabilities of the probe then
    _begun: Callable[[], object] = lambda: None

    def sync_weights(self, step: int) -> None:
        self._begun()
        if step == self._step:
            return
        example = Example("", (TokenSequence.of(self.probe, [0.0] + [1.0] * (len(self.probe) - 1)),))
        (self._expected,) = self.runner.log_probs([example], Readout())
        self._on_first_rank(partial(self._send, self.weights(), step))
        self._step = step
        self._require_same_weights()

    def submit(self, groups: Sequence[Sequence[Episode[T]]], params: SamplingParams) -> Callable[[], list[T]]:
        ranks = self.runner.ranks
        own = _in_background(partial(self._play, Episodes(groups, ranks.rank, ranks.size), params))

        @cache
        def results() -> list[T]:
            """The weights are checked again, since a server may have been restarted, or be in use by another run."""
            played = self.runner.from_all_ranks(ranks.together(own.result), 0)
            self._require_same_weights()
            return played

        self._begun = results
        return results

    def metrics(self) -> dict[str, float]:
        return {"server_gap": self.gap}

    def resume(self) -> None:
        """A run that was killed while it sent full weights has left the server paused."""
        if not self.has_adapter:
            self._on_first_rank(self.client.resume)

    def require_processed_log_probs(self) -> None:
        """Under top_k 1, a token has probability 1 in the distribution that it is drawn from."""

        def check() -> None:
            prompt = Prompt(np.array(self.probe[:3], np.int32), [(0,)], 4)
            if (
                min(self.client.sample(self.base_model, prompt, SamplingParams(Sampling(top_k=1), ())).log_probs)
                < -0.75
            ):
                cause = f"{self.client.name} gives log-probabilities from before the sampling settings are applied."
                raise RunError(f"{cause}\n  Start it with --logprobs-mode processed_logprobs.")

        self._on_first_rank(check)

    def close(self) -> None:
        """Stops what is in the background, and takes the run's adapter out of the server."""
        self.client.closed.set()
        if self.has_adapter and self._step is not None and self.runner.ranks.first:
            with suppress(RunError):
                replace(self.client, timeout=5).unload_adapter(self._model(self._step))

    def _model(self, step: int | None) -> str:
        return f"{self.folder.name}-{step}" if self.has_adapter else self.base_model

    def _send(self, weights: dict[str, Tensor], step: int) -> None:
        folder = self.folder / f"step-{step}"
        try:
            self.save(weights, folder)
            for file in folder.iterdir():  # safetensors lets only the owner read; the folder above decides who may
                file.chmod(0o644)
        except (OSError, SafetensorError) as error:
            fix = "Free some space, or set trainer.sampling.shared_folder."
            raise RunError(
                f"The weights for vLLM cannot be written to {folder}: {first_line(error)}.\n  {fix}"
            ) from error
        if not self.has_adapter:
            self.client.reload_weights(folder)
        else:
            self.client.load_adapter(self._model(step), folder)
            if self._step is not None:
                self.client.unload_adapter(self._model(self._step))
        if self._step is not None:
            shutil.rmtree(self.folder / f"step-{self._step}")

    def _require_same_weights(self) -> None:
        def gap() -> float:
            assert self._step is not None
            theirs = np.array(self.client.log_probs(self._model(self._step), self.probe))
            if fault := self.check.fault(reading := Reading(self._step, self._expected, theirs)):
                fix = "Serve base_model, unquantised and for this run alone. Then run the same command to resume."
                raise RunError(f"{self.client.name} {fault}.\n  {fix}")
            return reading.gap

        self.gap = self._on_first_rank(gap)

    def _on_first_rank(self, work: Callable[[], T]) -> T:
        """Every rank gets its result, or its failure."""
        ranks = self.runner.ranks
        results = ranks.together(lambda: [work()] if ranks.first else [])
        return ranks.from_first(lambda: results[0])

    def _play(self, episodes: Episodes[T], params: SamplingParams) -> dict[int, T]:
        model = self._model(self._step)
        while episodes and not self.client.closed.is_set():
            for number, prompt in list(episodes.asking.items()):
                episodes.answer_later(number, _in_background(partial(self.client.sample, model, prompt, params)))
            episodes.poll(None)
        return episodes.results


def _in_background(work: Callable[[], T]) -> Future[T]:
    """Not in an executor, whose threads a server that hangs would keep the process waiting for."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
