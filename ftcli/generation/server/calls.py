"""This module hands requests from the web server's thread to the episodes that answer them."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from ftcli.generation.server.protocol import ApiError, ChatRequest, Choice, Piece
from ftcli.generation.types import Branch, Episode

Event = Piece | Choice | ApiError  # a call's last event is its Choice or an error


@dataclass(eq=False)
class ModelCall:
    """A call asks for one answer. A request with `n` makes that many calls."""

    request: ChatRequest
    index: int  # among the request's
    send: Callable[[Event], None]  # any thread may call it
    is_abandoned: bool = False  # nobody waits for the answer any more


class CallQueue:
    """This holds the calls that were made with one key, until they are answered."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unclaimed = deque[ModelCall]()
        self._claims: list[Future[ModelCall | None]] = []  # of the episodes that wait for a call
        self._unanswered: set[ModelCall] = set()
        self._last_answer = time.monotonic()
        self._closed_with: ApiError | None = None

    def put(self, call: ModelCall) -> None:
        """Adds a call. The episode that answered last gets it, since its cached prompt is probably the call's start."""
        with self._lock:
            if self._closed_with:
                call.send(self._closed_with)
                return
            self._unanswered.add(call)
            if self._claims:
                self._claims.pop().set_result(call)
            else:
                self._unclaimed.append(call)

    def close(self, error: ApiError) -> None:
        """Refuses the calls that are unanswered, and any later calls, and lets the episodes end."""
        with self._lock:
            self._closed_with = error
            for call in self._unanswered:
                call.is_abandoned = True
                call.send(error)
            while self._claims:
                self._claims.pop().set_result(None)

    def quiet_since(self) -> float:
        """Returns the time since which the caller has not been waiting for an answer."""
        return time.monotonic() if self._unanswered else self._last_answer

    def answer_all(self, answer: Callable[[ModelCall], Episode[None]]) -> Episode[None]:
        """Answers calls until the queue is closed. It branches, so that calls which come together run together."""
        while True:
            call = yield self._claim()
            if call is None:
                return
            if not self._claims:
                yield Branch(self.answer_all(answer))
            yield from answer(call)
            with self._lock:
                self._last_answer = time.monotonic()
                self._unanswered.discard(call)

    def _claim(self) -> Future[ModelCall | None]:
        claim = Future[ModelCall | None]()
        with self._lock:
            if self._closed_with:
                claim.set_result(None)
            elif self._unclaimed:
                claim.set_result(self._unclaimed.popleft())
            else:
                self._claims.append(claim)
        return claim
