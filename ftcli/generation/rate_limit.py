"""Spaces the requests to a server, so that they keep to its limits by the minute and to any pause that it asks for."""

import threading
import time


class RateLimit:
    """Lets requests start one after another, each once the one before has had its share of a minute."""

    def __init__(self, requests_per_minute: float | None = None, tokens_per_minute: float | None = None) -> None:
        self._seconds_a_request = 60 / requests_per_minute if requests_per_minute else 0.0
        self._seconds_a_token = 60 / tokens_per_minute if tokens_per_minute else 0.0
        self._queue = threading.Lock()
        self._free_at = 0.0
        self._paused_until = 0.0

    def wait(self, tokens: float, stop: threading.Event) -> bool:
        """Waits until a request of so many tokens may start, and returns True. It returns False if `stop` is set."""
        with self._queue:
            while not stop.is_set():
                delay = max(self._free_at, self._paused_until) - time.monotonic()
                if delay <= 0:
                    self._free_at = time.monotonic() + max(self._seconds_a_request, tokens * self._seconds_a_token)
                    return True
                stop.wait(delay)
        return False

    def pause(self, seconds: float) -> None:
        """Holds every request back for so long. A server that throttles one request would throttle the others."""
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)
