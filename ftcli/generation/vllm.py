"""This module samples through a vLLM server, which is sent the policy's weights and is checked to have them.

Every rank runs its share of the episodes, in a thread that makes no collective call. So training can go on
meanwhile. The first rank alone sends weights.
"""

import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor

from ftcli.data.example import Example, TokenSequence
from ftcli.errors import RunError, first_line
from ftcli.forward.head.chunks import Readout
from ftcli.generation.episodes import Episodes
from ftcli.generation.types import Episode, Prompt, Sample, SamplingParams
from ftcli.generation.vllm_client import VllmClient
from ftcli.recipe.sampling import Sampling
from ftcli.training.runner import ModelRunner

T = TypeVar("T")
HALF_PRECISION_GAP = 0.15  # the most that one side's rounding explains; in bf16, a small model's makes nearly 0.1
_ROUNDING = 1e-5  # a move that fp32 could make by itself
_BEYOND_NOISE = 4  # times the gap


class Reading(NamedTuple):
    """A reading holds both sides' log-probabilities of one fixed text, at one version of the weights."""

    step: int
    policy: NDArray[np.floating]
    server: NDArray[np.floating]

    @property
    def gap(self) -> float:
        """Returns the mean absolute difference between the two sides."""
        return _distance(self.policy, self.server)


@dataclass
class WeightCheck:
    """This judges from Readings whether a server has the policy's weights.

    The two never agree exactly, and one update may move the policy by less than they differ. So each side is also
    compared with itself: when the policy's numbers have moved, the server's must have moved too.
    """

    is_policy_fp32: bool  # the server's precision is not known, so it is taken to be half
    _earlier: list[Reading] = field(default_factory=list)  # the first, and the last at which the server moved
    _unmoved_at: set[int] = field(default_factory=set)  # steps since then, at which only the policy had moved

    def fault(self, now: Reading) -> str | None:
        """Records a reading. Returns what is wrong with the server, in words that follow its name, or None."""
        for old in self._earlier:
            moved = _distance(now.policy, old.policy)
            if moved > _ROUNDING + _BEYOND_NOISE * old.gap and _distance(now.server, old.server) < moved / 2:
                return _stale(old, now)
        sides_in_half_precision = 1 if self.is_policy_fp32 else 2
        if not now.gap <= HALF_PRECISION_GAP * sides_in_half_precision:  # NaN is a fault too
            return f"has another model: its log-probabilities differ from the policy's by {now.gap:.2f} a token"
        if not self._earlier or _distance(now.server, self._earlier[-1].server):
            self._earlier = [*self._earlier[:1], now]
            self._unmoved_at.clear()
        elif _distance(now.policy, self._earlier[-1].policy) > _ROUNDING:
            self._unmoved_at.add(now.step)
            if len(self._unmoved_at) > 1:  # once may be an update that half precision rounded away
                return _stale(self._earlier[-1], now)
        return None


def _stale(old: Reading, now: Reading) -> str:
    return f"answers with the weights of step {old.step:,}, and was sent those of step {now.step:,}"


def _distance(first: NDArray[np.floating], second: NDArray[np.floating]) -> float:
    return float(np.abs(first - second).mean())


@dataclass
class VllmGenerator:
    """This is the TextGenerator for a vLLM server, which samples from a copy of the policy's weights."""

    client: VllmClient
    runner: ModelRunner
    probe: list[int]  # the text that the weights are checked on
    weights: Callable[[], dict[str, Tensor]]  # gathers what is to be sent on the first rank
    save: Callable[[dict[str, Tensor], Path], None]
    folder: Path  # which the server can read, and whose name no other run has
    base_model: str  # the server's name for it
    has_adapter: bool
    check: WeightCheck
    _gap: float = 0.0  # at the last check of the weights
    _step: int | None = None  # whose weights the server has
    _expected: Any = None  # the policy's log-probabilities of the probe then
    _sent: list[int] = field(default_factory=list)  # the steps whose weights are in the folder
    _unfinished: list[int] = field(default_factory=list)  # for each submission, the weights' step when it began

    def sync_weights(self, step: int) -> None:
        """Sends the server the policy's weights, unless it has this step's. Running episodes go on with them."""
        if step == self._step:
            return
        example = Example("", (TokenSequence.of(self.probe, [0.0] + [1.0] * (len(self.probe) - 1)),))
        (self._expected,) = self.runner.log_probs([example], Readout())
        self._on_first_rank(partial(self._send, self.weights(), step))  # every rank takes part in gathering them
        self._step = step
        self._require_same_weights()

    def submit(self, groups: Sequence[Sequence[Episode[T]]], params: SamplingParams) -> Callable[[], list[T]]:
        """Starts the episodes in a background thread, and returns a function that waits for their results."""
        ranks = self.runner.ranks
        began_at = self._step or 0
        self._unfinished.append(began_at)
        episodes = Episodes(groups, ranks.rank, ranks.size)
        local_results = _in_background(partial(self._run, episodes, params))

        @cache
        def wait() -> list[T]:
            results = self.runner.from_all_ranks(ranks.together(local_results.result), 0)
            self._unfinished.remove(began_at)
            self._require_same_weights()  # the server may have been restarted, or be in use by another run
            return results

        return wait

    def metrics(self) -> dict[str, float]:
        """Returns how far the server's log-probabilities were from the policy's, at the last check."""
        return {"server_gap": self._gap}

    def resume(self) -> None:
        """Unpauses the server, which a run that was killed while it sent full weights has left paused."""
        if not self.has_adapter:
            self._on_first_rank(self.client.resume)

    def require_processed_log_probs(self) -> None:
        """Raises unless the server gives log-probabilities under the distribution that it draws from."""

        def check() -> None:
            # Under top_k 1, every token that is drawn has probability 1.
            prompt = Prompt(np.array(self.probe[:3], np.int32), [(0,)], 4)
            if (
                min(self.client.sample(self.base_model, prompt, SamplingParams(Sampling(top_k=1), ())).log_probs)
                < -0.75
            ):
                cause = f"{self.client.name} gives log-probabilities from before the sampling settings are applied."
                raise RunError(f"{cause}\n  Start it with --logprobs-mode processed_logprobs.")

        self._on_first_rank(check)

    def close(self) -> None:
        """Stops what is in the background, and takes the run's adapters out of the server."""
        self.client.closed.set()
        with suppress(RunError):
            for step in self._sent if self.has_adapter else ():
                replace(self.client, timeout=5).unload_adapter(self._model_name(step))

    def _model_name(self, step: int | None) -> str:
        if self.has_adapter:
            return f"{self.folder.name}-{step}"
        return self.base_model

    def _send(self, weights: dict[str, Tensor], step: int) -> None:
        """Writes the weights to the shared folder, has the server load them, and removes those out of use."""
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
        oldest_in_use = step
        if self.has_adapter:
            self.client.load_adapter(self._model_name(step), folder)
            oldest_in_use = min([step, *self._unfinished])  # a request that is under way keeps its adapter
        else:
            self.client.reload_weights(folder)
        self._sent.append(step)
        while self._sent[0] < oldest_in_use:
            if self.has_adapter:
                self.client.unload_adapter(self._model_name(self._sent[0]))
            shutil.rmtree(self.folder / f"step-{self._sent.pop(0)}")

    def _require_same_weights(self) -> None:
        def gap() -> float:
            assert self._step is not None
            served = np.array(self.client.log_probs(self._model_name(self._step), self.probe))
            reading = Reading(self._step, self._expected, served)
            fault = self.check.fault(reading)
            if fault:
                fix = "Serve base_model, unquantised and for this run alone. Then run the same command to resume."
                raise RunError(f"{self.client.name} {fault}.\n  {fix}")
            return reading.gap

        self._gap = self._on_first_rank(gap)

    def _on_first_rank(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first rank alone. Every rank gets its result, or its failure."""
        ranks = self.runner.ranks
        results = ranks.together(lambda: [work()] if ranks.first else [])
        return ranks.from_first(lambda: results[0])

    def _run(self, episodes: Episodes[T], params: SamplingParams) -> dict[int, T]:
        while episodes and not self.client.closed.is_set():
            for number, prompt in list(episodes.asking.items()):
                episodes.answer_later(number, _in_background(partial(self._sample, prompt, params)))
            episodes.poll(None)
        return episodes.results

    def _sample(self, prompt: Prompt, params: SamplingParams) -> Sample:
        """Asks the server for a sample from the newest weights that it has."""
        step = self._step
        sample = self.client.sample(self._model_name(step), prompt, params)
        sample.weights_step = step or 0
        return sample


def _in_background(work: Callable[[], T]) -> Future[T]:
    """Runs `work` in a daemon thread. The process would wait at exit for an executor's, if the server hangs."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
