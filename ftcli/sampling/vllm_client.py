"""The requests that ftcli makes of a vLLM server: samples from token ids, log-probabilities, and new weights."""

import hashlib
import json
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from ftcli.errors import RunError, first_line
from ftcli.masking import without_secrets
from ftcli.processes import LOOPBACK
from ftcli.sampling.sampler import Prompt, Sample, Settings

T = TypeVar("T")
WAITS = (1.0, 4.0, 16.0)  # seconds before each new try
# Nothing that the server has as a default may change the distribution.
_PLAIN = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_FOR_ADAPTERS = "Start it with --enable-lora, a --max-lora-rank that is enough, and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
_FOR_WEIGHTS = "Start it with VLLM_SERVER_DEV_MODE=1."
_SHARED = "It must be able to read trainer.sampling.shared_folder."
_RESUME = "See to the server, and run the same command to resume."


def server_seed(seed: tuple[int, ...]) -> int:
    """The one number that vLLM takes for a sample's seed."""
    return int.from_bytes(hashlib.sha256(repr(tuple(map(int, seed))).encode()).digest()[:7])


@dataclass(frozen=True)
class VllmClient:
    """A request that fails or hangs, or whose answer is not whole, is tried again a few times. Threads may share it."""

    url: str
    timeout: float
    key: str | None = None
    closed: threading.Event = field(default_factory=threading.Event)  # once it is set, nothing is tried again

    @property
    def name(self) -> str:
        return f"The vLLM server at {without_secrets(self.url)}"

    def base_model(self) -> str:
        """The name that it serves its own weights under."""

        def read(answer: bytes) -> str:
            return next(str(card["id"]) for card in json.loads(answer)["data"] if not card.get("parent"))

        return self._ask("/v1/models", None, read, "Check trainer.sampling.url and api_key_variable.")

    def sample(self, model: str, prompt: Prompt, settings: Settings) -> Sample:
        """One sample. The server's prefix cache shares what prompts have in common."""
        sampling = settings.sampling
        body = _PLAIN | {
            "model": model,
            "prompt": prompt.ids.tolist(),
            "max_tokens": prompt.most,
            "n": 1,
            "seed": server_seed(prompt.seeds[0]),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or 0,
            "watermarking": False,
            "stop_token_ids": sorted(settings.stop_ids),
            "ignore_eos": True,  # only our stop tokens end it
            "logprobs": 0,
            "return_token_ids": True,
        }
        return self._ask("/v1/completions", body, partial(_sample_in, prompt, settings), _RESUME)

    def log_probs(self, model: str, ids: Sequence[int]) -> list[float]:
        """Of each token but the first."""

        def read(answer: bytes) -> list[float]:
            given = zip(ids[1:], json.loads(answer)["choices"][0]["prompt_logprobs"][1:], strict=True)
            return [float(candidates[str(token)]["logprob"]) for token, candidates in given]

        body = {"model": model, "prompt": list(ids), "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        return self._ask("/v1/completions", body, read, _RESUME)

    def load_adapter(self, name: str, folder: Path) -> None:
        """A new name for each version keeps the prefix cache from serving the last one's keys and values."""
        body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}  # so that a second try is no error
        self._ask("/v1/load_lora_adapter", body, bytes, f"{_FOR_ADAPTERS} {_SHARED}")

    def unload_adapter(self, name: str) -> None:
        self._ask("/v1/unload_lora_adapter", {"lora_name": name}, bytes, _RESUME)

    def reload_weights(self, folder: Path) -> None:
        """Pausing also clears the prefix cache."""
        self._ask("/pause?mode=abort&clear_cache=true", {}, bytes, _FOR_WEIGHTS)
        try:
            body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            self._ask("/collective_rpc", body, bytes, f"{_FOR_WEIGHTS} {_SHARED}")
        finally:
            self.resume()

    def resume(self) -> None:
        self._ask("/resume", {}, bytes, _FOR_WEIGHTS)

    def send(self, path: str, body: dict[str, Any] | None) -> bytes:
        """One try. Without a body it is a GET."""
        content = None if body is None else json.dumps(body).encode()
        request = Request(
            self.url.rstrip("/").removesuffix("/v1") + path, content, {"Content-Type": "application/json"}
        )
        if self.key:  # not passed on to wherever a redirect leads
            request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        is_here = urlsplit(self.url).hostname in (LOOPBACK, "localhost")
        with build_opener(ProxyHandler({} if is_here else None)).open(request, timeout=self.timeout) as response:
            return bytes(response.read())

    def _ask(self, path: str, body: dict[str, Any] | None, read: Callable[[bytes], T], fix: str) -> T:
        route = path.partition("?")[0]
        for wait in (*WAITS, None):
            try:
                return read(self.send(path, body))
            except HTTPError as error:
                cause = f"{error.code} {' '.join(error.read().decode(errors='replace').split())[:300]}"
                if error.code != 429 and error.code < 500:
                    raise RunError(f"{self.name} refuses {route}: {cause}\n  {fix}") from error
            except (OSError, HTTPException, ValueError, LookupError, TypeError, StopIteration) as error:
                cause = first_line(error)
            if wait is None or self.closed.wait(wait):
                break
        raise RunError(f"{self.name} gave no answer to {route} in {len(WAITS) + 1} tries: {cause}\n  {fix}")


def _sample_in(prompt: Prompt, settings: Settings, answer: bytes) -> Sample:
    """It raises a ValueError unless the answer has one sample, which ended as it was asked to.

    A server does not give the entropy. Minus the log-probabilities of what was drawn has the same mean.
    """
    if len(choices := json.loads(answer)["choices"]) != 1:
        raise ValueError(f"it gave {len(choices)} samples for a prompt, and 1 was asked for")
    (choice,) = choices
    ids = [int(token) for token in choice["token_ids"]]
    log_probs = [float(value) for value in choice["logprobs"]["token_logprobs"]]
    stops = [place for place, token in enumerate(ids, 1) if token in settings.stop_ids]
    if len(ids) != min([*stops, prompt.most]):
        raise ValueError(f"a sample has {len(ids)} tokens, and did not end at a stop token or the limit")
    if len(log_probs) != len(ids) or not all(map(math.isfinite, log_probs)):
        raise ValueError("a sample lacks log-probabilities")
    if max(ids) >= (settings.vocabulary or math.inf):
        raise ValueError(f"it drew token {max(ids)}, which the model here does not have")
    return Sample(ids, log_probs, entropy=-sum(log_probs), stopped=bool(stops))
