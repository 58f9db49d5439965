"""Asks the model behind an OpenAI-compatible server, for `generate`, `chat` and `evaluate`."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ftcli.disk.fingerprint import value_digest
from ftcli.disk.journal import Journal
from ftcli.errors import FtcliError, InputError, RunError, listing
from ftcli.generation.chat_client import ChatClient, Completion
from ftcli.generation.rate_limit import RateLimit
from ftcli.http_client import RETRIES, TransientError, WebError
from ftcli.masking import without_secrets
from ftcli.recipe.sampling import Sampling
from ftcli.serving.requests import Request

_AT_ONCE = 8  # requests
_SILENCE = 600  # seconds, for an answer
_FIRST_RETRIES = 2  # of a first request. A server may always fail in a way of asking that it lacks
_OPENAI = "api.openai.com"  # the one host that gets OPENAI_API_KEY without being asked to


class ServerFlags(NamedTuple):
    """Holds the flags that say how a server is asked."""

    model: str | None = None
    api_key_variable: str | None = None
    send: str = "auto"
    concurrency: int | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None

    def require_unused(self) -> None:
        """Raises if any is given, for a command that asks no server."""
        for name, value in self._asdict().items():
            if value != self._field_defaults[name]:
                flag = name.replace("_", "-")
                raise InputError(f"--{flag} is for a server.\n  Give its URL, such as http://localhost:8080/v1.")


class Endpoint:
    """An endpoint is a model at an OpenAI-compatible server. Its failures name the flag that may mend them."""

    def __init__(self, url: str, flags: ServerFlags, journal: Journal, warn: Callable[[str], None]) -> None:
        """Checks the flags. If they name no model, it asks the server, which must then have exactly one."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            cause = f"{without_secrets(url)} is not a URL of a server."
            raise InputError(f"{cause}\n  Write one such as http://localhost:8080/v1.")
        for name in ("concurrency", "requests_per_minute", "tokens_per_minute"):
            value = getattr(flags, name)
            if value is not None and not value > 0:
                raise InputError(
                    f"--{name.replace('_', '-')}: no request could be sent at this value.\n  Write 1 or more."
                )
        variable = flags.api_key_variable
        if not variable and parts.hostname == _OPENAI:
            variable = "OPENAI_API_KEY"
        if variable and not os.environ.get(variable):
            fix = "Set it. --api-key-variable takes the name of a variable, and never the key."
            raise InputError(f"The environment variable for the server's API key is not set.\n  {fix}")
        self._key = os.environ[variable] if variable else None
        self.at_once = flags.concurrency or _AT_ONCE
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._client = ChatClient(parts._replace(path=path).geturl(), self._key, _SILENCE, warn)
        self._client.rate_limit = RateLimit(flags.requests_per_minute, flags.tokens_per_minute)
        self._client.journal = journal
        self._times_asked = Counter[str]()  # by the request's digest
        self.usage = self._client.usage
        self.url = self._client.url
        self.model = flags.model or self._only_model()

    def _only_model(self) -> str:
        with self._explained(InputError):
            names = self._client.models()
        if len(names) != 1:
            raise InputError(f"{self.url} has {listing(names) or 'no models listed'}.\n  Name one with --model.")
        return names[0]

    def ask_all(self, requests: Sequence[Request], sampling: Sampling, as_chat: bool) -> Iterator[Completion]:
        """Yields the reply to each request, in their order. Several requests are sent at a time."""
        numbered = []
        for request in requests:
            digest = value_digest(request)
            numbered.append((request, self._times_asked[digest]))
            self._times_asked[digest] += 1
        return self._client.in_parallel(
            lambda item: self.ask(item[0], sampling, as_chat, repeat=item[1]), numbered, self.at_once
        )

    def ask(
        self, request: Request, sampling: Sampling, as_chat: bool, is_first: bool = False, repeat: int = 0
    ) -> Completion:
        """Returns the reply to a request. Without `as_chat`, the server completes the request's text alone.

        With `is_first` it is retried less, and a failure is put down to the flags. `repeat` counts the earlier
        requests that are the same.
        """
        question = request.for_openai() if as_chat else {"prompt": request.text}
        body = {"model": self.model, **question, **_settings(sampling)}
        failure, retries = (InputError, _FIRST_RETRIES) if is_first else (RunError, RETRIES)
        with self._explained(failure):
            return self._client.complete(body, retries, repeat)

    @contextmanager
    def _explained(self, failure: type[FtcliError]) -> Iterator[None]:
        """Turns a WebError into a message with a fix. It is a `failure`, unless the key or the network is at fault."""
        try:
            yield
        except WebError as error:
            status = error.http_status
            if status in (401, 403):
                problem = "does not accept the key" if self._key else "needs a key"
                fix = "Put the API key in an environment variable, and name the variable with --api-key-variable."
                raise InputError(error.message(f"{self.url} {problem}: it", fix)) from error
            if status == 429 or (status is None and isinstance(error, TransientError)):
                raise RunError(error.message(self.url)) from error
            fix = error.fix
            if status is not None and status < 500:
                fix = "Check --model, and that the URL ends as in /v1."
            raise failure(error.message(self.url, fix)) from error


def _settings(sampling: Sampling) -> dict[str, Any]:
    """Returns the sampling fields of a request's body."""
    settings = {"max_tokens": sampling.max_new_tokens, "temperature": sampling.temperature}
    if sampling.temperature:  # a server's own defaults would cut the distribution
        settings["top_p"] = sampling.top_p
        if sampling.top_k:
            settings["top_k"] = sampling.top_k
    return settings
