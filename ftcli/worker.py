"""A child process that answers calls, so that code which hangs or crashes can be named and ended.

The child holds one `Host` object. The caller sends a method's name and arguments over a socket, and gets back the
result or a `WorkerError`. Each worker leads a process group, so whatever it starts is killed with it.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

from ftcli.processes import kill_group
from ftcli.streams import outlive_readers

GRACE = 2.0  # seconds that a process has to obey an alarm or to exit, before it is killed
_LONGEST_WAIT = 2e6  # seconds; poll counts milliseconds in 32 bits
_FORK = "fork"  # in place of a method's name; the new worker's socket follows it


class WorkerError(Exception):
    """A call gave no result. The message says what happened, and can follow the name of what was called."""


class Raised(WorkerError):
    """The method raised an exception."""


class Timeout(WorkerError):
    """The method did not return in time."""

    @classmethod
    def after(cls, seconds: float, place: str = "") -> "Timeout":
        return cls(f"gave no answer in {seconds:g} seconds, and was stopped{place}.")


class Crashed(WorkerError):
    """The worker's process has ended."""

    def __init__(self, status: int | None) -> None:
        """Takes the exit status, which is not known for a forked worker."""
        super().__init__("ended its process." if status is None else f"ended its process, with status {status}.")
        self.status = status


class Host:
    """The object in a worker's process whose methods are called. A subclass's module should be quick to import."""

    can_fork = False  # its process then has no thread of ftcli's, since threads make a fork unsafe

    def place_of(self, error: BaseException) -> str:
        """Returns " at file.py:line" for the line that is to blame for an exception, or "" if there is none."""
        return ""

    def describe_error(self, error: BaseException) -> str:
        """Returns an exception's type, its place and the start of its text."""
        return f"raised {type(error).__name__}{self.place_of(error)}: {str(error)[:300]}"


class Worker:
    """The caller's handle on a child process, which takes one call at a time."""

    def __init__(self, connection: Connection, pid: int, process: subprocess.Popen[bytes] | None = None) -> None:
        self.pid = pid
        self._connection = connection
        self._process = process  # None for a fork, whose parent is another worker
        self._fork_lock = threading.Lock()

    @classmethod
    def start(
        cls, host: type[Host] | str, environment: Mapping[str, str] | None = None, log: IO[bytes] | None = None
    ) -> "Worker":
        """Starts a new Python process with an instance of `host`. What it prints goes to `log`, or to stderr.

        A host that the caller cannot import is named as module:Class.
        """
        if not isinstance(host, str):
            host = f"{host.__module__}:{host.__name__}"
        connection, child_end = Pipe()
        with child_end:
            arguments = [*host.split(":"), str(child_end.fileno())]
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.main()", *arguments],
                stdin=subprocess.PIPE,  # never written to: its end tells the child that this process has gone
                stdout=subprocess.DEVNULL,
                stderr=log,
                env=environment,
                pass_fds=[child_end.fileno()],
                start_new_session=True,  # so that Ctrl-C lets the step finish
            )
        return cls(connection, process.pid, process)

    @property
    def is_alive(self) -> bool:
        return not self._connection.closed

    def call(
        self, method: str, *args: Any, timeout: float, interrupt: bool = False, since: Callable[[], float] | None = None
    ) -> Any:
        """Calls a method of the host and returns its result, or raises Raised, Timeout or Crashed.

        The worker is killed after `timeout` seconds. With `interrupt`, it gets an alarm first, and lives on if that
        stops the method. That is not for code which sets alarms itself, as math-verify does. `since` gives the
        monotonic time from which the seconds count, if that is not the call's start. It may move on meanwhile.
        """
        alarm = None
        patience = timeout
        if interrupt:
            alarm = timeout
            patience += GRACE
        try:
            self._connection.send((method, args, alarm))
            left = patience
            while not self._connection.poll(min(left, _LONGEST_WAIT)):
                left = since() + patience - time.monotonic() if since else 0
                if left <= 0:
                    kill_group(self.pid)
                    self.close()
                    raise Timeout.after(timeout)
            answer = self._connection.recv()
        except (EOFError, OSError) as error:
            self.close()
            raise Crashed(self._process.returncode if self._process else None) from error
        if isinstance(answer, WorkerError):
            raise answer
        return answer

    def fork(self) -> "Worker":
        """Returns a copy of this worker as it is now, which ends with it at the latest. Threads may call this at once.

        It raises EOFError or OSError if no process can be made.
        """
        with self._fork_lock:
            connection, child_end = Pipe()
            with child_end, _socket_of(self._connection) as channel:
                self._connection.send((_FORK, (), None))
                socket.send_fds(channel, [b"+"], [child_end.fileno()])
        return Worker(connection, pid=connection.recv())

    def close(self) -> None:
        """Ends the worker, its forks and whatever they have started."""
        if not self.is_alive:
            return
        # Closing alone would not reach the worker if a process forked from this one has a copy of the socket.
        with suppress(OSError), _socket_of(self._connection) as channel:
            channel.shutdown(socket.SHUT_RDWR)
        self._connection.close()
        if self._process:
            with self._process:
                with suppress(subprocess.TimeoutExpired):
                    self._process.communicate(timeout=GRACE)  # closes its stdin, and waits while it kills its forks
                kill_group(self.pid)


def _socket_of(connection: Connection) -> socket.socket:
    """Returns a second handle on the connection's socket, which can pass file descriptors."""
    channel = socket.socket(fileno=os.dup(connection.fileno()))
    channel.setblocking(True)  # after socket.setdefaulttimeout, making it has unblocked both handles
    return channel


# What follows runs in the child.


class _Alarm(BaseException):
    """A call's time is up. It is not an Exception, so that the user's code does not catch it."""


def main() -> None:
    """Answers calls on the main thread, where alarms work, until the caller closes the socket or dies."""
    _, module, name, descriptor = sys.argv
    del sys.argv[1:]  # the user's code may parse them
    caller_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # the command's stdout may be JSON
    outlive_readers()

    host = getattr(import_module(module), name)()
    if not host.can_fork:
        threading.Thread(target=_end_with_caller, args=(caller_pipe,), daemon=True).start()
    _serve(Connection(int(descriptor)), host)
    kill_group(os.getpid())


def _end_with_caller(caller_pipe: int) -> None:
    """Kills this worker when the pipe closes, even in the middle of a call."""
    os.read(caller_pipe, 1)
    kill_group(os.getpid())


def _serve(connection: Connection, host: Host) -> None:
    """Answers requests until the connection closes, and then kills this worker's forks."""
    os.set_inheritable(connection.fileno(), False)  # a program that the host starts would hide a crash by holding it
    forks: set[int] = set()
    with suppress(EOFError, OSError):
        while True:
            method, args, alarm = connection.recv()
            if method == _FORK:
                _reap(forks)
                forks.add(_fork(connection, host))
            else:
                answer = _answer(host, method, args, alarm)
                sys.stdout.flush()
                connection.send(answer)
    for pid in forks:
        kill_group(pid)


def _answer(host: Host, method: str, args: tuple[Any, ...], alarm: float | None) -> Any:
    """Returns the method's result, or the WorkerError for the caller to raise."""
    try:
        with _alarm_after(alarm):
            return getattr(host, method)(*args)
    except _Alarm as error:
        return Timeout.after(error.args[0], host.place_of(error))
    except BaseException as error:
        return Raised(host.describe_error(error))


@contextmanager
def _alarm_after(seconds: float | None) -> Iterator[None]:
    """Raises _Alarm in the block after so many seconds. With None, it leaves the process's timer alone."""
    if seconds is None:
        yield
        return

    def interrupt(*_: object) -> None:
        raise _Alarm(seconds)

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _fork(connection: Connection, host: Host) -> int:
    """Receives a socket, forks a worker that answers on it, and returns that worker's process id."""
    with _socket_of(connection) as channel:
        descriptors = socket.recv_fds(channel, 1, 1)[1]
    if not descriptors:
        raise EOFError
    gc.freeze()  # the fork's collector would otherwise visit, and so copy, every object that is loaded
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # forks are waited for here, whatever the user's code has set
    with Connection(descriptors[0]) as fork_connection:
        pid = os.fork()
        if pid == 0:
            try:
                os.setpgid(0, 0)
                connection.close()
                fork_connection.send(os.getpid())
                _serve(fork_connection, host)
            finally:
                os._exit(0)
    return pid


def _reap(forks: set[int]) -> None:
    """Removes the forks that have exited from the set, and kills what they started."""
    while forks:
        pid, _ = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        if pid in forks:
            forks.remove(pid)
            kill_group(pid)
