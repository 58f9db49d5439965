"""This module makes the requests to a vLLM server: for samples, for log-probabilities, and to load new weights."""

import base64
import hashlib
import io
import json
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ftcli.data.example import UNKNOWN_ROUTE
from ftcli.errors import RunError, first_line
from ftcli.generation.types import Prompt, Routes, Sample, SamplingParams
from ftcli.http_client import TransientError, WebError, fetch, retried
from ftcli.masking import without_secrets

T = TypeVar("T")
# Nothing that the server has as a default may change the distribution.
_PLAIN = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_FOR_ADAPTERS = "Start it with --enable-lora, --max-lora-rank >= adapter.r, and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
_FOR_WEIGHTS = "Start it with VLLM_SERVER_DEV_MODE=1."
_SHARED = "It must be able to read trainer.sampling.shared_folder."
_RESUME = "Fix the server, and run the same command to resume."


def server_seed(seed: tuple[int, ...]) -> int:
    """Returns a hash of a sample's seed, since vLLM takes a single integer."""
    return int.from_bytes(hashlib.sha256(repr(tuple(map(int, seed))).encode()).digest()[:7])


@dataclass(frozen=True)
class VllmClient:
    """This talks to one vLLM server. Threads may share it.

    A request that fails or hangs, or whose answer is not whole, is tried again a few times.
    """

    url: str
    timeout: float
    key: str | None = None
    closed: threading.Event = field(default_factory=threading.Event)  # once it is set, nothing is tried again

    @property
    def name(self) -> str:
        """Returns the words that open a message about the server."""
        return f"The vLLM server at {without_secrets(self.url)}"

    def base_model(self) -> str:
        """Returns the name under which the server serves its base weights, without any adapter."""

        def read(answer: bytes) -> str:
            return next(str(card["id"]) for card in json.loads(answer)["data"] if not card.get("parent"))

        return self._request("/v1/models", None, read, "Check trainer.sampling.url and api_key_variable.")

    def sample(self, model: str, prompt: Prompt, params: SamplingParams) -> Sample:
        """Returns a sample for the prompt's first seed. The server's cache shares what prompts have in common."""
        sampling = params.sampling
        body = _PLAIN | {
            "model": model,
            "prompt": prompt.ids.tolist(),
            "max_tokens": prompt.max_tokens,
            "n": 1,
            "seed": server_seed(prompt.seeds[0]),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or 0,
            "watermarking": False,
            "stop_token_ids": sorted(params.stop_ids),
            "ignore_eos": True,  # only our stop tokens end it
            "logprobs": params.likeliest,
            "return_tokens_as_token_ids": True,
            "return_token_ids": True,
        }
        return self._request("/v1/completions", body, partial(_read_sample, prompt, params), _RESUME)

    def log_probs(self, model: str, ids: Sequence[int]) -> list[float]:
        """Returns the log-probability that the served model gives each token but the first."""

        def read(answer: bytes) -> list[float]:
            given = zip(ids[1:], json.loads(answer)["choices"][0]["prompt_logprobs"][1:], strict=True)
            return [float(candidates[str(token)]["logprob"]) for token, candidates in given]

        body = {"model": model, "prompt": list(ids), "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        return self._request("/v1/completions", body, read, _RESUME)

    def load_adapter(self, name: str, folder: Path) -> None:
        """Has the server load the adapter in a folder.

        Give each version a new name, or the prefix cache would serve the last version's keys and values.
        """
        body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}  # so that a second try is no error
        body["is_3d_lora_weight"] = True  # any LoRA on experts is on their stacked weights
        self._request("/v1/load_lora_adapter", body, bytes, f"{_FOR_ADAPTERS} {_SHARED}")

    def unload_adapter(self, name: str) -> None:
        """Removes an adapter from the server. If it is gone, a try whose answer was lost may have removed it."""
        try:
            self._request("/v1/unload_lora_adapter", {"lora_name": name}, bytes, _RESUME)
        except RunError as error:
            if not (isinstance(error.__cause__, WebError) and error.__cause__.http_status == 404):
                raise

    def reload_weights(self, folder: Path) -> None:
        """Pauses the server, clears its prefix cache, has it load the full weights in a folder, and resumes it.

        Requests that are under way go on with the new weights.
        """
        self._request("/pause?mode=keep&clear_cache=true", {}, bytes, _FOR_WEIGHTS)
        try:
            body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            # A load whose answer was lost may still be running, so a second could overlap it or the sampling after it.
            self._request("/collective_rpc", body, bytes, f"{_FOR_WEIGHTS} {_SHARED}", repeatable=False)
        finally:
            self.resume()

    def resume(self) -> None:
        """Unpauses the server."""
        self._request("/resume", {}, bytes, _FOR_WEIGHTS)

    def send(self, path: str, body: dict[str, Any] | None) -> bytes:
        """Sends a request once, and returns the answer. Without a body it is a GET."""
        return fetch(self.url.rstrip("/").removesuffix("/v1") + path, body, self.key, self.timeout)

    def _fix_for(self, error: WebError, fix: str) -> str:
        """Returns the advice for a request that has failed. `fix` is the request's."""
        return fix

    def _request(
        self, path: str, body: dict[str, Any] | None, read: Callable[[bytes], T], fix: str, repeatable: bool = True
    ) -> T:
        """Sends a request, with retries, and returns `read` of the answer. `fix` is the advice if that fails."""

        def attempt() -> T:
            answer = self.send(path, body)
            try:
                return read(answer)
            except (ValueError, LookupError, TypeError, StopIteration) as error:
                raise TransientError(self.url, f"gave a faulty answer: {first_line(error)}", fix) from error

        try:
            return retried(attempt, repeatable=repeatable, stop=self.closed)
        except WebError as error:
            raise RunError(
                error.message(f"{self.name}, asked for {path.partition('?')[0]},", self._fix_for(error, fix))
            ) from error


def _read_sample(prompt: Prompt, params: SamplingParams, answer: bytes) -> Sample:
    """Returns the sample in an answer. Raises ValueError unless there is just one, which ended as it was asked to.

    A server does not give the entropy. Minus the log-probabilities of what was drawn has the same mean.
    """
    choices = json.loads(answer)["choices"]
    if len(choices) != 1:
        raise ValueError(f"it gave {len(choices)} samples for a prompt, and 1 was asked for")
    (choice,) = choices
    ids = [int(token) for token in choice["token_ids"]]
    log_probs = [float(value) for value in choice["logprobs"]["token_logprobs"]]
    stops = [place for place, token in enumerate(ids, 1) if token in params.stop_ids]
    if len(ids) != min([*stops, prompt.max_tokens]):
        raise ValueError(f"a sample has {len(ids)} tokens, and did not end at a stop token or the limit")
    if len(log_probs) != len(ids) or not all(map(math.isfinite, log_probs)):
        raise ValueError("a sample lacks log-probabilities")
    if max(ids) >= (params.vocabulary or math.inf):
        raise ValueError(f"it drew token {max(ids)}, which the model here does not have")
    sample = Sample(ids, log_probs, entropy=-sum(log_probs), stopped=bool(stops))
    if params.likeliest:
        places = zip(choice["logprobs"]["top_logprobs"], ids, strict=True)
        sample.likeliest = [_likeliest(place, params) for place, _ in places]
    if params.needs_routes:
        sample.routes = _routes(choice.get("routed_experts"), len(prompt.ids) + len(ids))
    return sample


def _likeliest(place: dict[str, float], params: SamplingParams) -> dict[int, float]:
    """Returns the likeliest tokens' log-probabilities by id. vLLM also lists the drawn token, wherever it ranks."""
    by_id = {int(name.removeprefix("token_id:")): float(value) for name, value in place.items()}
    known = [token for token in by_id if token < (params.vocabulary or math.inf)]
    return {token: by_id[token] for token in sorted(known, key=by_id.__getitem__)[-params.likeliest :]}


def _routes(encoded: str | None, length: int) -> Routes:
    """Decodes the experts of a prompt's and a sample's tokens. The last token has none, since it is never computed."""
    if not encoded:
        cause = "trainer.replay_routing: the vLLM server does not say which experts it chose."
        raise RunError(f"{cause}\n  Start it with --enable-return-routed-experts.")
    given = np.load(io.BytesIO(base64.b64decode(encoded))).astype(np.int16)
    if len(given) < length - 1:
        raise ValueError(f"it gave the experts of {len(given)} tokens, and {length - 1} were computed")
    routes: Routes = np.pad(given[: length - 1], ((0, 1), (0, 0), (0, 0)), constant_values=UNKNOWN_ROUTE)
    return routes
