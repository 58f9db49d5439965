"""Handles SIGINT, SIGTERM and SIGHUP: the first asks the run to finish its step and save, and the second exits at once.

Python runs a signal handler only when the main thread is back from C, which a long backward pass or a stuck
collective call puts off. So a thread reads the signals from the interpreter's wake-up socket instead.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StopRequest:
    """Records whether a signal has asked the run to stop."""

    number: int | None = None  # the signal that asked
    patient: bool = False  # until there is work to save, the first signal exits too


@contextmanager
def watch_signals(
    on_request: Callable[[], None], before_exit: Callable[[], None], echo: float
) -> Iterator[StopRequest]:
    """Yields a StopRequest that the first signal sets, calling `on_request`. A second calls `before_exit` and exits.

    Signals within `echo` seconds of the first count as the same signal, since launchers and `timeout` send it twice.
    Outside the main thread, Python cannot handle signals, so nothing is watched.
    """
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return
    receiver, sender = socket.socketpair()
    watched = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        watched.append(signal.SIGHUP)

    def watch() -> None:
        requested_at = 0.0
        while received := receiver.recv(1):
            number = received[0]
            if number not in watched:
                continue
            if number == signal.SIGHUP and request.number:  # the shell and the terminal each send one
                continue
            if request.patient and request.number is None:
                request.number = number
                requested_at = time.monotonic()
                on_request()
            elif time.monotonic() - requested_at >= echo:
                before_exit()
                os._exit(128 + number)
        receiver.close()

    sender.setblocking(False)
    wakeup = signal.set_wakeup_fd(sender.fileno())
    # Python writes to the wake-up socket only for signals that have a handler.
    handlers = {number: signal.signal(number, lambda *_: None) for number in watched}
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield request
    finally:
        signal.set_wakeup_fd(wakeup)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        sender.close()
