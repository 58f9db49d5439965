"""The GPU benchmark's scheduler, on jobs that are a few lines of Python."""

import json
import random
import sys
from math import inf
from textwrap import dedent
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.gpu.libraries import PROJECT
from benchmarks.gpu.scheduler import Job, Scheduler
from benchmarks.gpu.stages import Stage

PRELUDE = """
import os, subprocess, sys, time
from pathlib import Path
from benchmarks.gpu.stages import *
shared = Path.cwd().parent
def wait_for(name):
    while not (shared / name).exists():
        time.sleep(0.01)
"""


def job(name, code, **settings):
    return Job(name, [sys.executable, "-c", PRELUDE + dedent(code)], {"PYTHONPATH": str(PROJECT)}, **settings)


@pytest.fixture
def run(tmp_path):
    def run(*jobs, seconds=120, memory=10):
        results = {}
        Scheduler(memory, 8, tmp_path, tmp_path / "logs", results.__setitem__).run(jobs, seconds)
        assert results.keys() == {job.name for job in jobs}
        return results

    return run


WITH_A_CHILD = """
    child = subprocess.Popen(["sleep", "600"], process_group=0)
    (shared / "partial").write_text(f"{os.getpid()} {child.pid}")
    (shared / "partial").rename(shared / "pids")
    print("started", flush=True)
    wait_for("over")
    child.kill()
"""


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_every_other_process_is_suspended_while_a_job_is_timed_and_only_then(run):
    timed = """
        import psutil
        wait_for("pids")
        others = [psutil.Process(int(pid)) for pid in (shared / "pids").read_text().split()]
        def stopped():
            time.sleep(0.1)
            return [other.status() == "stopped" for other in others]
        before = stopped()
        with alone():
            during = stopped()
        save_figures({"stopped": [before, during, stopped()]})
        (shared / "over").touch()
    """
    results = run(job("other", WITH_A_CHILD), job("timed", timed))
    assert results["timed"].figures["stopped"] == [[False, False], [True, True], [False, False]]
    assert results["other"].status == "passed"


def test_waiting_to_be_timed_does_not_count_against_a_jobs_limit():
    waiting = SimpleNamespace(seconds_to={Stage.ALONE: 200})
    timed = SimpleNamespace(seconds_to={Stage.ALONE: 200, Stage.SHARED: 203})
    assert [Scheduler._seconds_alone(running) for running in (waiting, timed)] == [0, 3]


def test_a_job_that_fails_crashes_or_hangs_stops_no_other_and_keeps_its_log_and_figures(run, tmp_path):
    results = run(
        job("fails", "save_figures({'loss': 2}); enter(Stage.ALONE); raise ValueError('no kernel\\nfor it')"),
        job("crashes", "enter(Stage.ALONE); os.abort()"),
        job("hangs while timed", "enter(Stage.ALONE); time.sleep(600)", seconds_alone=0.2),
        job("hangs", "time.sleep(600)", seconds=0.5, memory={Stage.START: inf}),
        job("lacks", "skip_without('no_such_module')"),
        job("depends", "", after=("fails",)),
        job("passes", "enter(Stage.LOAD)", memory={Stage.LOAD: 1}),
    )
    assert {name: (result.status, result.cause.partition(" over ")[0]) for name, result in results.items()} == {
        "fails": ("failed", "ValueError: no kernel"),
        "crashes": ("failed", "it was ended by signal 6"),
        "hangs while timed": ("failed", "its timed steps took"),
        "hangs": ("failed", "it ran for"),
        "lacks": ("skipped", "no_such_module is not installed"),
        "depends": ("skipped", "fails did not pass"),
        "passes": ("passed", ""),
    }
    assert results["fails"].figures == {"loss": 2} and "Traceback" in (tmp_path / "logs/fails.log").read_text()


def test_at_the_time_limit_no_process_is_left_and_a_log_says_where_its_job_was(run, tmp_path):
    results = run(job("long", WITH_A_CHILD), job("later", "", after=("long",)), job("last", ""), seconds=5)
    assert [results[name].status for name in ("long", "later", "last")] == ["cut off", "not started", "not started"]
    assert "in wait_for" in (tmp_path / "logs/long.log").read_text()
    assert not any(is_running(int(pid)) for pid in (tmp_path / "pids").read_text().split())


def test_a_job_that_runs_out_of_memory_is_tried_again_in_its_other_form(run, tmp_path):
    again = job("big", "print('second')")
    results = run(
        job("big", "sys.exit('CUDA out of memory')", if_out_of_memory=again),
        job("wrong", "sys.exit('a wrong shape')", if_out_of_memory=job("wrong", "")),
        job("depends", "", after=("big",)),
    )
    assert [results[name].status for name in ("big", "wrong", "depends")] == ["passed", "failed", "passed"]
    assert (tmp_path / "logs/big.log").read_text() == "CUDA out of memory\nsecond\n"


@pytest.mark.parametrize("seed", range(3))
def test_jobs_never_hold_more_than_the_gpu_has_and_all_finish(run, tmp_path, seed):
    """Granting every load that fits would leave no room for any job's steps."""
    rng = random.Random(seed)
    jobs = []
    for number in range(8):
        weights = rng.randint(1, 4)
        peak = rng.choice([weights + rng.randint(1, 6), inf])
        code = f"""
            def hold(amount):
                with (shared / "held").open("a") as file:
                    file.write(f"[{number}, {{amount}}]\\n")
                time.sleep(0.03)
            enter(Stage.LOAD), hold({weights}), enter(Stage.TRAIN), hold({min(peak, 10)}), hold(0)
        """
        jobs.append(job(str(number), code, memory={Stage.LOAD: weights, Stage.TRAIN: peak}))
    assert {result.status for result in run(*jobs).values()} == {"passed"}
    held = {}
    for number, amount in map(json.loads, (tmp_path / "held").read_text().splitlines()):
        held[number] = amount
        assert sum(held.values()) <= 10
