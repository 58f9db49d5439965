"""This module makes requests to a server with OpenAI's API, for a judge and for a model that is served."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from ftcli.disk.journal import Journal
from ftcli.generation.rate_limit import RateLimit
from ftcli.http_client import RETRIES, TransientError, WebError, fetch, retried, status_error
from ftcli.masking import without_secrets

T = TypeVar("T")
Item = TypeVar("Item")
_CHECK_URL = "Check its URL, which usually ends in /v1."
# What services say, in an error's code or message, when a filter rejects the prompt.
_FILTERED = re.compile(
    r"content.?(filter|policy|management)|invalid_prompt|ResponsibleAI|data_?inspection|(prompt|input) was flagged",
    re.IGNORECASE,
)
_TOO_LONG = re.compile(r"context.?(size|length|window)|(prompt|input) is too long|maximum model length", re.IGNORECASE)
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell one, and no tokenizer takes it
# The values of finish_reason. Any other, such as a guardrail's, means that the model's answer is unknown.
_FINISHED = ("", "stop", "stop_sequence", "end_turn", "eos", "eos_token", "tool_calls", "tool_use", "function_call")
_CUT_OFF = ("length", "model_length", "max_tokens")
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
_THROTTLED = 429
_THROTTLED_ROUNDS = 3  # of retries. They take a minute and a half, which outlasts a limit by the minute
_IMAGE_DATA = re.compile(r"data:image/[^\"]*")
_OUT_OF_RANGE = re.compile(r"too large|maximum|less than|at most|between|must be in|exceed", re.IGNORECASE)


class Completion(NamedTuple):
    """This is a server's answer. With a `refusal`, the model's answer is unknown, which is not the same as empty."""

    content: str
    reasoning: str
    calls: list[tuple[str, str]]  # each call's name, and its arguments as JSON text
    stopped: bool
    prompt_tokens: int | None
    refusal: str | None = None  # why the server gave no answer
    answer_tokens: int | None = None  # with its reasoning

    @classmethod
    def refused(cls, why: str, prompt_tokens: int | None = None) -> "Completion":
        return cls("", "", [], False, prompt_tokens, why)


@dataclass
class Usage:
    """Counts what a server has answered in this command, and the tokens that it says they took."""

    requests: int = 0
    prompt_tokens: int = 0
    answer_tokens: int = 0
    uncounted: int = 0  # requests for which it gave no counts

    def add(self, completion: Completion) -> None:
        self.requests += 1
        self.prompt_tokens += completion.prompt_tokens or 0
        self.answer_tokens += completion.answer_tokens or 0
        self.uncounted += completion.answer_tokens is None

    def __str__(self) -> str:
        text = f"{self.prompt_tokens:,} prompt tokens and {self.answer_tokens:,} answer tokens"
        if self.uncounted:
            return f"{text}, not counting {self.uncounted:,} of {self.requests:,} requests that came without counts"
        return text


class ChatClient:
    """This asks one server, and learns which settings its model refuses. Threads may share it. It raises WebErrors."""

    def __init__(self, url: str, key: str | None, silence: float, warn: Callable[[str], None]) -> None:
        parts = urlsplit(url)
        self._base = parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions"))
        self.url = without_secrets(self._base.geturl())
        self._key = key
        self._silence = silence
        self._warn = warn
        self._refused: frozenset[str] = frozenset()
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self.rate_limit = RateLimit()
        self.journal = Journal()  # of the answers, so that none is paid for twice
        self.usage = Usage()

    def in_parallel(self, ask: Callable[[Item], T], items: Iterable[Item], at_once: int) -> Iterator[T]:
        """Yields `ask` of each item, in order. After a failure or an interrupt, no request waits to be tried again."""
        self._stop = threading.Event()
        pool = ThreadPoolExecutor(at_once)
        try:
            yield from pool.map(ask, items)
        except BaseException as error:
            self._stop.set()
            if isinstance(error, Exception):  # the requests that are under way are paid for, so their answers are kept
                pool.shutdown(cancel_futures=True)
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def models(self) -> list[str]:
        """Returns the names of the server's models."""
        return self._request("/models", None, lambda answer: [str(model["id"]) for model in answer["data"]], RETRIES)

    def complete(self, body: Mapping[str, Any], retries: int = RETRIES, repeat: int = 0) -> Completion:
        """Returns the answer to the body's `messages`, or the continuation of its `prompt`.

        `repeat` numbers the requests that have the same body, so that the journal tells their answers apart.
        """
        key = [self.url, body, repeat]
        kept = self.journal.get(key)
        if kept:
            return Completion(*kept)
        completion = self._complete(body, retries)
        if not completion.refusal:  # a filter may be turned off before the next try
            self.journal.put(key, completion)
        with self._lock:
            self.usage.add(completion)
        return completion

    def _complete(self, body: Mapping[str, Any], retries: int) -> Completion:
        """Asks the server. A model that refuses temperature or top_p is asked without, and max_tokens is renamed."""
        route = "/chat/completions" if "messages" in body else "/completions"
        refused = self._refused
        while True:
            sent = _adapted(body, refused)
            try:
                completion = self._request(route, sent, _read_completion, retries)
            except WebError as error:
                if _rejects_the_prompt(error):
                    return Completion.refused(f"it {error.cause.rstrip('.')}")
                setting = _refused_setting(error, sent)
                if not setting:
                    raise
                refused |= {setting}
            else:
                self._remember(refused, body["model"])  # only now is it clear that those settings were the cause
                return completion

    def _remember(self, refused: frozenset[str], model: str) -> None:
        with self._lock:
            for setting in sorted(refused - self._refused - {"max_tokens"}):
                self._warn(f"{model} takes no {setting}, so it samples with its default")
            self._refused |= refused

    def _request(self, route: str, body: Mapping[str, Any] | None, read: Callable[[Any], T], retries: int) -> T:
        url = self._base._replace(path=self._base.path + route).geturl()
        stop = self._stop

        def attempt() -> T:
            if not self.rate_limit.wait(_tokens_at_most(body), stop):
                raise WebError(url, "was not asked", "Run the command again.")
            try:
                return answered()
            except TransientError as error:
                if "insufficient_quota" in (error.details.get("code"), error.details.get("type")):
                    raise WebError(url, error.cause, "Add credit to the account.", error.http_status) from error
                if error.http_status == _THROTTLED:
                    self.rate_limit.pause(error.retry_after)
                raise

        def answered() -> T:
            text = fetch(url, body, self._key, self._silence).decode(errors="replace")
            try:
                answer = json.loads(text)
                if answer.get("error"):  # a gateway may have sent 200 before the model failed
                    raise status_error(url, self._key, _status_of(answer["error"]), text)
                if any(choice.get("finish_reason") in _BROKEN_OFF for choice in answer.get("choices") or ()):
                    raise TransientError(url, "broke off its answer", "Try again later.")
                return read(answer)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise WebError(url, "did not answer as OpenAI's API does", _CHECK_URL) from error

        idle_rounds = 0  # of retries, in which the server answered no request at all
        while True:
            answered_before = self.usage.requests
            try:
                return retried(attempt, retries, stop=stop)  # a completion changes nothing, so it is safe to repeat
            except TransientError as error:
                idle_rounds = idle_rounds + 1 if self.usage.requests == answered_before else 0
                if error.http_status != _THROTTLED or idle_rounds >= _THROTTLED_ROUNDS or stop.is_set():
                    raise


def _tokens_at_most(body: Mapping[str, Any] | None) -> float:
    """Estimates a request's tokens as services do for their limits: by its characters, and its longest answer."""
    if body is None:
        return 0
    text = _IMAGE_DATA.sub("", json.dumps(body, ensure_ascii=False))
    return len(text.encode(errors="replace")) / 4 + float(body.get("max_tokens", body.get("max_completion_tokens", 0)))


def _status_of(failure: Any) -> int:
    """Returns the HTTP status that an answer's `error` gives as its code, or else 200."""
    if isinstance(failure, dict) and str(failure.get("code")).isdecimal():
        return int(failure["code"])
    return 200


def _adapted(body: Mapping[str, Any], refused: frozenset[str]) -> dict[str, Any]:
    """Returns the body without the refused settings. Some hosted models know max_tokens only by its newer name."""
    adapted = {name: value for name, value in body.items() if name not in refused}
    if "max_tokens" in refused and "max_tokens" in body:
        adapted["max_completion_tokens"] = body["max_tokens"]
    return adapted


def _refused_setting(error: WebError, sent: Mapping[str, Any]) -> str | None:
    """Returns the setting that the model does not take. A value that is too large is for the user to correct."""
    if error.http_status not in (400, 422):
        return None
    for name in ("max_tokens", "temperature", "top_p"):
        is_named = name == error.details.get("param") or name in error.cause
        if name in sent and is_named and not (sent[name] and _OUT_OF_RANGE.search(error.cause)):
            has_newer_name = "max_completion_tokens" in error.cause or "support" in error.cause
            if name != "max_tokens" or has_newer_name:
                return name
    return None


def _rejects_the_prompt(error: WebError) -> bool:
    """Returns whether the error is of this prompt alone: a content filter stopped it, or it is too long."""
    text = f"{error.details.get('code')} {error.details.get('type')} {error.cause}"
    if error.http_status in (200, 400, 403, 422, 451):
        return bool(_FILTERED.search(text) or _TOO_LONG.search(text))
    return error.http_status == 413


def _read_completion(answer: dict[str, Any]) -> Completion:
    choice = answer["choices"][0]
    ending = (choice.get("finish_reason") or "").lower()
    usage = answer.get("usage") or {}
    prompt_tokens = usage.get("prompt_tokens")
    if ending.startswith("content_filter"):
        return Completion.refused("its content filter stopped the answer", prompt_tokens)
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    if ending == "refusal" or message.get("refusal"):
        words = " ".join(str(message.get("refusal") or "no reason given").split())[:100]
        return Completion.refused(f"the model refused ({words})", prompt_tokens)
    if ending not in (*_FINISHED, *_CUT_OFF):
        return Completion.refused(f"it ended the answer for the reason {ending[:40]}", prompt_tokens)
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(_whole(function["name"]), _whole(_as_text(function.get("arguments")))) for function in functions]
    answer_tokens = usage.get("completion_tokens")
    return Completion(
        _whole(content), _whole(reasoning), calls, ending in _FINISHED, prompt_tokens, answer_tokens=answer_tokens
    )


def _whole(text: str) -> str:
    return _HALF_A_CHARACTER.sub("\ufffd", text)


def _as_text(arguments: object) -> str:
    """Returns a call's arguments as JSON text. Some servers send them as an object."""
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments)
