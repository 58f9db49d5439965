"""This module is the web server. It checks each request's key, size and parameters, and waits for its answers."""

import asyncio
import hashlib
import ipaddress
import json
import socket
import threading
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from ftcli.errors import InputError
from ftcli.generation.server.calls import CallQueue, Event, ModelCall
from ftcli.generation.server.protocol import MAX_BODY, ApiError, ChatRequest, Choice, Piece, usage_of
from ftcli.processes import LOOPBACK

_KEEP_ALIVE = 3600  # seconds. A client that reused a connection just as it was closed would lose its request
_ENDING = 5  # seconds for the last answers to be sent


def is_loopback(host: str) -> bool:
    """Returns whether a host's name or address can only mean this machine."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def wrong_key() -> ApiError:
    return ApiError("The API key is wrong, or its rollout has ended.", "invalid_api_key", status=401)


class ChatServer:
    """This serves /v1/chat/completions and /v1/models in a background thread. Each key has a CallQueue."""

    def __init__(self, model_name: str, host: str = LOOPBACK, port: int = 0) -> None:
        """Starts to listen. Port 0 is any port that is free."""
        self.model_name = model_name
        self._queues: dict[bytes | None, CallQueue] = {}  # by the key's digest, so that timing tells nothing of it
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server((host, port), family=family, backlog=2048)
        except (OSError, OverflowError) as error:
            raise InputError(f"Port {port} of {host} cannot be used: {error}.\n  Choose another.") from error
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # or each answer would wait 40 ms
        address = f"[{host}]" if ":" in host else host
        self.url = f"http://{address}:{self._listener.getsockname()[1]}/v1"

        routes = [Route("/v1/chat/completions", self._complete, methods=["POST"]), Route("/v1/models", self._models)]
        handlers = dict.fromkeys([ApiError, HTTPException, ClientDisconnect], _error_response)
        app = Starlette(routes=routes, exception_handlers=handlers)
        config = uvicorn.Config(
            app, log_config=None, log_level="error", lifespan="off", ws="none", timeout_keep_alive=_KEEP_ALIVE
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],), daemon=True)
        self._thread.start()

    def open(self, key: str | None, queue: CallQueue) -> None:
        """Puts the requests that have this key in the queue. With None, any key will do, from this machine."""
        self._queues[_digest(key)] = queue

    def revoke(self, key: str | None) -> None:
        """Refuses the key from now on, with any of its requests that are under way."""
        queue = self._queues.pop(_digest(key), None)
        if queue:
            queue.close(wrong_key())

    def close(self) -> None:
        """Refuses what is unanswered, and stops listening."""
        for queue in list(self._queues.values()):
            queue.close(ApiError("The server is stopping.", status=503))
        self._server.should_exit = True
        self._thread.join(_ENDING)

    def _queue_for(self, request: Request) -> CallQueue:
        """Returns the queue of the request's key."""
        queue = self._queues.get(None)
        if queue:
            # A web page can reach loopback through its visitor's browser, which then names the page's host.
            origin = request.headers.get("origin", "").rpartition("//")[2].rsplit(":", 1)[0].strip("[]")
            if not is_loopback(request.url.hostname or "") or (origin and not is_loopback(origin)):
                raise ApiError("Without a key, only this machine's programs are served.", status=403)
            return queue
        queue = self._queues.get(_digest(request.headers.get("authorization", "").partition(" ")[2]))
        if queue is None:
            raise wrong_key()
        return queue

    async def _models(self, request: Request) -> Response:
        self._queue_for(request)
        model = {"id": self.model_name, "object": "model", "created": 0, "owned_by": "ftcli"}
        return _json_response({"object": "list", "data": [model]})

    async def _complete(self, request: Request) -> Response:
        queue = self._queue_for(request)
        completion = _Completion(ChatRequest.from_body(await _body_of(request)), self.model_name)
        for call in completion.calls:
            queue.put(call)
        watcher = asyncio.create_task(completion.abandon_on_disconnect(request))
        try:
            if completion.request.stream:
                first = await completion.next_event()  # so that a refusal still has its status
                return StreamingResponse(completion.chunks(first), media_type="text/event-stream")
            return _json_response(await completion.whole())
        finally:
            watcher.cancel()


class _Completion:
    """This collects the events of one request's calls, and writes them in the API's form."""

    def __init__(self, request: ChatRequest, model_name: str) -> None:
        self.request = request
        self.calls = [ModelCall(request, index, partial(self._send, index)) for index in range(request.n or 1)]
        self._heading = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}
        self._loop = asyncio.get_running_loop()
        self._events = asyncio.Queue[tuple[int, Event]]()
        self._choices: dict[int, Choice] = {}

    def _send(self, index: int, event: Event) -> None:
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

    def _abandon(self) -> None:
        for call in self.calls:
            call.is_abandoned = True

    async def abandon_on_disconnect(self, request: Request) -> None:
        await request.receive()  # the body has been read, so only a disconnection can come
        self._send(0, ApiError("The client has gone."))

    async def next_event(self) -> tuple[int, Piece | Choice]:
        """Waits for an event of any of the calls. Raises if that call is refused."""
        index, event = await self._events.get()
        if isinstance(event, ApiError):
            self._abandon()
            raise event
        if isinstance(event, Choice):
            self._choices[index] = event
        return index, event

    async def whole(self) -> dict[str, Any]:
        """Waits for all the answers, and returns the response."""
        while len(self._choices) < len(self.calls):
            await self.next_event()
        choices = [
            {"index": index, "message": choice.as_message(), "finish_reason": choice.finish_reason, "logprobs": None}
            for index, choice in sorted(self._choices.items())
        ]
        return self._heading | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def chunks(self, first: tuple[int, Piece | Choice]) -> AsyncIterator[str]:
        """Yields the response as server-sent events."""
        try:
            for call in self.calls:
                yield self._chunk([_streamed(call.index, {"role": "assistant", "content": ""})])
            index, event = first
            while True:
                yield self._chunk([_streamed_event(index, event)])
                if len(self._choices) == len(self.calls):
                    break
                index, event = await self.next_event()
            if self.request.stream_options and self.request.stream_options.include_usage:
                yield self._chunk([], usage=self._usage())
            yield "data: [DONE]\n\n"
        except ApiError as error:
            yield f"data: {json.dumps(error.body())}\n\n"
        finally:
            self._abandon()

    def _chunk(self, choices: list[dict[str, Any]], **more: Any) -> str:
        chunk = self._heading | {"object": "chat.completion.chunk", "choices": choices} | more
        return f"data: {json.dumps(chunk)}\n\n"

    def _usage(self) -> dict[str, int]:
        return usage_of(list(self._choices.values()))


def _streamed(index: int, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
    return {"index": index, "delta": delta, "finish_reason": finish_reason}


def _streamed_event(index: int, event: Piece | Choice) -> dict[str, Any]:
    """Returns an event as a chunk's choice. A Choice's text has come in pieces, so only its calls are left."""
    if isinstance(event, Piece):
        return _streamed(index, event.as_delta())
    calls = [call | {"index": number} for number, call in enumerate(event.tool_calls())]
    return _streamed(index, {"tool_calls": calls} if calls else {}, event.finish_reason)


async def _body_of(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY:
            raise ApiError(f"The request is over the limit of {MAX_BODY >> 20} MiB.", "request_too_large", status=413)
    return bytes(body)


def _digest(key: str | None) -> bytes | None:
    return None if key is None else hashlib.sha256(key.encode()).digest()


def _json_response(body: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path} is not served. Use POST /v1/chat/completions."
        error = ApiError(message, "unknown_url", status=error.status_code)
    refused = error if isinstance(error, ApiError) else ApiError("The client has gone.")
    return _json_response(refused.body(), refused.status)
