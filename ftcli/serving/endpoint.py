"""A model behind an OpenAI-compatible server, asked through the `openai` client."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from ftcli.errors import FtcliError, InputError, RunError, first_line, listing
from ftcli.masking import MASK, without_secrets
from ftcli.recipe.sampling import Sampling
from ftcli.serving.requests import Request

_AT_ONCE = 8  # requests
_RETRIES = 5  # of a request that fails in a way that may pass. The client waits longer before each
_OPENAI = "api.openai.com"  # the one host that gets OPENAI_API_KEY without being asked to


class Said(NamedTuple):
    """A server's answer."""

    content: str
    reasoning: str
    calls: list[tuple[str, str]]  # each one's name, and its arguments as JSON text
    stopped: bool
    prompt_tokens: int | None


class Endpoint:
    """One model at a server."""

    def __init__(
        self, url: str, model: str | None, key_variable: str | None, at_once: int | None, warn: Callable[[str], None]
    ) -> None:
        """It asks the server for its models' names, unless one is given."""
        try:
            import openai
        except ImportError:
            raise InputError("--endpoint needs the openai package.\n  Run pip install openai.") from None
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
        self._warn = warn
        self._openai = openai
        self._refused: set[str] = set()  # the settings that this model does not take
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        base_url = parts._replace(path=path, query="").geturl()
        self.url = without_secrets(base_url)
        self._client = openai.OpenAI(
            base_url=base_url,
            api_key=self._key or "none",
            default_query=dict(parse_qsl(parts.query)),
            max_retries=_RETRIES,
        )
        self.model = model or self._only_model()

    def _only_model(self) -> str:
        with self._explained(InputError):
            names = [model.id for model in self._client.with_options(max_retries=1).models.list()]
        if len(names) != 1:
            raise InputError(f"{self.url} has {listing(names) or 'no models listed'}.\n  Name one with --model.")
        return str(names[0])

    def ask_all(self, requests: Sequence[Request], sampling: Sampling, as_chat: bool) -> Iterator[Said]:
        """Several at a time, and in their order."""
        pool = ThreadPoolExecutor(self._at_once)
        try:
            yield from pool.map(lambda request: self.ask(request, sampling, as_chat), requests)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def ask(self, request: Request, sampling: Sampling, as_chat: bool, is_first: bool = False) -> Said:
        """Without `as_chat`, it is the request's text that is completed. A first request is not waited for long."""
        client = self._client.with_options(max_retries=2) if is_first else self._client
        with self._explained(InputError if is_first else RunError):
            while True:
                refused = set(self._refused)
                try:
                    return self._ask(client, request, self._settings(sampling, refused), as_chat)
                except self._openai.BadRequestError as error:
                    if error.param in refused or error.param not in ("max_tokens", "temperature"):
                        raise
                    if error.param == "temperature" and error.param not in self._refused:
                        self._warn(f"{self.model} takes no temperature, so it samples as it likes")
                    self._refused.add(error.param)

    def _settings(self, sampling: Sampling, refused: set[str]) -> dict[str, Any]:
        """Local servers know max_tokens, and some hosted models only its newer name."""
        limit = "max_completion_tokens" if "max_tokens" in refused else "max_tokens"
        settings: dict[str, Any] = {limit: sampling.max_new_tokens}
        if "temperature" not in refused:
            settings["temperature"] = sampling.temperature
        if sampling.temperature:  # a server's own defaults would cut the distribution
            settings |= {"top_p": sampling.top_p} | ({"top_k": sampling.top_k} if sampling.top_k else {})
        return settings

    def _ask(self, client: Any, request: Request, settings: dict[str, Any], as_chat: bool) -> Said:
        if as_chat:
            body = request.for_openai()
            messages = body.pop("messages")
            answer = client.chat.completions.create(model=self.model, messages=messages, extra_body=body | settings)
        else:
            answer = client.completions.create(model=self.model, prompt=request.text, extra_body=settings)
        if not getattr(answer, "choices", None):
            raise RunError(f"{self.url} did not answer as OpenAI's API does.\n  Its URL usually ends in /v1.")
        choice = answer.choices[0]
        ending = choice.finish_reason != "length", answer.usage and answer.usage.prompt_tokens
        if not as_chat:
            return Said(choice.text or "", "", [], *ending)
        message = choice.message
        reasoning = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        return Said(message.content or "", reasoning or "", calls, *ending)

    @contextmanager
    def _explained(self, failure: type[FtcliError]) -> Iterator[None]:
        openai = self._openai
        try:
            yield
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            cause = f"{self.url} does not accept the key" if self._key else f"{self.url} needs a key"
            raise InputError(f"{cause}.\n  Put one in a variable, and name that with --api-key-variable.") from None
        except openai.APIConnectionError as error:
            cause = f"{self.url} does not answer: {first_line(error.__cause__ or error)}."
            raise RunError(f"{cause}\n  Start the server, or check the URL.") from None
        except (openai.OpenAIError, ValueError, AttributeError) as error:  # the last two from a page that is not JSON
            said = first_line(error)
            if isinstance(error, openai.APIStatusError):
                body = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
                said = f"status {error.status_code}, {' '.join(str(body).split())}"
            said = (said.replace(self._key, MASK) if self._key else said)[:300]
            raise failure(f"{self.url} failed: {said}\n  Check --model, and that the URL ends as in /v1.") from None
