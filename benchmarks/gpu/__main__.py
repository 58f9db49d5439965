"""Proves ftcli on this GPU and times it against Unsloth and TRL, as far as the time goes. It needs no network.

The same command goes on with the jobs that have not finished yet.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.gpu import jobs, report
from benchmarks.gpu.cases import Task
from benchmarks.gpu.libraries import KIT
from benchmarks.gpu.pack import require_sources
from benchmarks.gpu.results import Results
from benchmarks.gpu.scheduler import Result, Scheduler, Status

_UNSCHEDULED_BYTES = 1e9  # of the GPU, for what the jobs take beyond their plans
_REHEARSED_BYTES = 80e9  # so that a rehearsal's jobs wait for each other as they would on a large GPU


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=KIT / "data", help="default: the packed data")
    parser.add_argument("--minutes", type=float, default=30, help="the time limit; default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="use tiny models, on the CPU if there is no GPU")
    parser.add_argument("--only", nargs="+", metavar="JOB", help="jobs or cases to run, even if they have finished")
    parser.add_argument("--folder", type=Path, help=f"for results and scratch files; default: {KIT}/run or rehearsal")
    return parser.parse_args()


def examine_machine(rehearse: bool) -> dict[str, Any]:
    """Returns what machine.py prints. It runs before any job, so that its matrix product has the device to itself."""
    command = [sys.executable, "-m", f"{__package__}.machine", *["--rehearse"] * rehearse]
    environment = os.environ | jobs.environment("ftcli")
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    machine: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return machine


def main() -> None:
    started = time.monotonic()
    asked = arguments()
    require_sources(asked.data)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that suspended jobs are not left behind
    folder = (asked.folder or KIT / ("rehearsal" if asked.rehearse else "run")).absolute()
    scratch = folder / "scratch"
    task = Task(str(scratch), asked.rehearse, on_gpu=False, gpu_bytes=0)
    names = jobs.chosen_jobs(jobs.all_jobs(task, asked.data), asked.only or ())  # a misspelt name fails at once
    machine = examine_machine(asked.rehearse)
    results = Results.open(folder / "results", machine)

    task = replace(task, on_gpu=machine["on_gpu"], gpu_bytes=machine["memory"])
    every_job = jobs.all_jobs(task, asked.data.absolute())
    if not asked.only:
        names = {job.name for job in every_job if not (results.has_finished(job.name) or jobs.is_preparation(job.name))}
    chosen = jobs.with_preparations(every_job, names)
    failed = []

    def keep(name: str, result: Result) -> None:
        if result.status != Status.NOT_STARTED:
            print(f"{time.monotonic() - started:5.0f} s  {name}: {report.in_a_line(result)}", flush=True)
        if result.status == Status.FAILED:
            failed.append(name)
        results.keep(name, result)

    cores = len(os.sched_getaffinity(0))
    print(f"{len(chosen)} jobs on {machine['device']} and {cores} cores. Logs go to {results.logs}", flush=True)
    memory = machine["memory"] - _UNSCHEDULED_BYTES if task.on_gpu else _REHEARSED_BYTES
    scheduler = Scheduler(memory, cores, scratch / "jobs", results.logs, keep)
    try:
        scheduler.run(chosen, 60 * asked.minutes - (time.monotonic() - started))
    except KeyboardInterrupt:
        failed.append("interrupted")
    report.publish(results)
    unfinished = [name for name in names if not results.has_finished(name)]
    if unfinished:
        print(f"{len(unfinished)} of {len(names)} jobs have not finished. To go on, run it without --only.")
    sys.exit(1 if failed or report.disagreements(results) else 0)


if __name__ == "__main__":
    main()
