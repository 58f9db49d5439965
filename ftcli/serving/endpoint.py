"""The model that `evaluate --endpoint` asks, behind an OpenAI-compatible server."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from ftcli.errors import FtcliError, InputError, RunError, listing
from ftcli.generation.chat_client import ChatClient, Completion
from ftcli.http_client import RETRIES, TransientError, WebError
from ftcli.recipe.sampling import Sampling
from ftcli.serving.requests import Request

_AT_ONCE = 8  # requests
_SILENCE = 600  # seconds, for an answer
_FIRST_RETRIES = 2  # of a first request. A server may always fail in a way of asking that it lacks
_OPENAI = "api.openai.com"  # the one host that gets OPENAI_API_KEY without being asked to


class Endpoint:
    """One model at a server."""

    def __init__(
        self, url: str, model: str | None, key_variable: str | None, at_once: int | None, warn: Callable[[str], None]
    ) -> None:
        """It asks the server for its models' names, unless one is given."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError("--endpoint: that is not a URL.\n  Write one such as http://localhost:8080/v1.")
        if at_once is not None and at_once < 1:
            raise InputError("--concurrency: nothing would be asked.\n  Write 1 or more.")
        variable = key_variable or ("OPENAI_API_KEY" if parts.hostname == _OPENAI else None)
        if variable and not os.environ.get(variable):
            fix = "Set it. --api-key-variable takes the name of a variable, and never the key."
            raise InputError(f"The variable that is to hold the server's key is not set.\n  {fix}")
        self._key = os.environ[variable] if variable else None
        self._at_once = at_once or _AT_ONCE
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._client = ChatClient(parts._replace(path=path).geturl(), self._key, _SILENCE, warn)
        self.url = self._client.url
        self.model = model or self._only_model()

    def _only_model(self) -> str:
        with self._explained(InputError):
            names = self._client.models()
        if len(names) != 1:
            raise InputError(f"{self.url} has {listing(names) or 'no models listed'}.\n  Name one with --model.")
        return names[0]

    def ask_all(self, requests: Sequence[Request], sampling: Sampling, as_chat: bool) -> Iterator[Completion]:
        """Several at a time, and in their order."""
        return self._client.in_parallel(lambda request: self.ask(request, sampling, as_chat), requests, self._at_once)

    def ask(self, request: Request, sampling: Sampling, as_chat: bool, is_first: bool = False) -> Completion:
        """Without `as_chat`, it is the request's text that is completed. A first request is not waited for long."""
        question = request.for_openai() if as_chat else {"prompt": request.text}
        body = {"model": self.model, **question, **_settings(sampling)}
        with self._explained(InputError if is_first else RunError):
            return self._client.complete(body, _FIRST_RETRIES if is_first else RETRIES)

    @contextmanager
    def _explained(self, failure: type[FtcliError]) -> Iterator[None]:
        try:
            yield
        except WebError as error:
            status = error.http_status
            if status in (401, 403):
                server = f"{self.url} {'does not accept the key' if self._key else 'needs a key'}: it"
                fix = "Put one in a variable, and name that with --api-key-variable."
                raise InputError(error.message(server, fix)) from error
            if status == 429 or (status is None and isinstance(error, TransientError)):
                raise RunError(error.message(self.url)) from error
            is_rejected = status is not None and status < 500
            fix = "Check --model, and that the URL ends as in /v1." if is_rejected else error.fix
            raise failure(error.message(self.url, fix)) from error


def _settings(sampling: Sampling) -> dict[str, Any]:
    """Returns the sampling fields of a request's body."""
    settings = {"max_tokens": sampling.max_new_tokens, "temperature": sampling.temperature}
    if sampling.temperature:  # a server's own defaults would cut the distribution
        settings["top_p"] = sampling.top_p
        if sampling.top_k:
            settings["top_k"] = sampling.top_k
    return settings
