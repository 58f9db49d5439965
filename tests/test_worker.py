"""The worker process, where the tests of rewards, tools and doctor do not reach it."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing

import psutil

from ftcli.rewards.hosts import RewardHost, ToolHost
from ftcli.worker import Worker

CALLER = """
import sys
from ftcli.rewards.hosts import RewardHost
from ftcli.worker import Worker
Worker.start(RewardHost).call("function", sys.argv[1], {}, [], timeout=1e12)
"""
HANGING = """
import os, subprocess, time
def hang():
    print(os.getpid(), subprocess.Popen(["sleep", "60"]).pid)
    time.sleep(60)
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_busy_worker_and_what_it_started_end_when_the_caller_is_killed(tmp_path):
    (tmp_path / "user.py").write_text(HANGING)
    with subprocess.Popen([sys.executable, "-c", CALLER, f"{tmp_path}/user.py:hang"], stderr=subprocess.PIPE) as caller:
        worker_pid, program_pid = map(int, caller.stderr.readline().split())
        os.kill(caller.pid, signal.SIGKILL)
    deadline = time.monotonic() + 10
    while is_running(worker_pid) or is_running(program_pid):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_users_code_finds_no_heavy_library_no_arguments_and_no_input(tmp_path):
    (tmp_path / "user.py").write_text(
        "import sys\n"
        "def look():\n"
        "    return [len({'numpy', 'pydantic', 'torch'} & set(sys.modules)), len(sys.argv[1:]), len(sys.stdin.read())]"
    )
    with closing(Worker.start(RewardHost)) as worker:
        assert worker.call("function", f"{tmp_path}/user.py:look", {}, [], timeout=60) == ([0, 0, 0], {})


def test_forks_work_when_sockets_have_a_default_timeout(tmp_path):
    (tmp_path / "user.py").write_text("import socket\nsocket.setdefaulttimeout(5)\ndef tool():\n    return 7\n")
    socket.setdefaulttimeout(5)
    try:
        with closing(Worker.start(ToolHost)) as worker:
            assert worker.call("load", [f"{tmp_path}/user.py:tool"], None, timeout=60) is None
            for _ in range(2):
                with closing(worker.fork()) as fork:
                    assert fork.call("call", "tool", {}, 0, 10, timeout=60) == ("7", None)
    finally:
        socket.setdefaulttimeout(None)
