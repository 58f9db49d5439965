"""The benchmark's jobs, in the order in which they matter."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from math import inf
from pathlib import Path

from benchmarks.gpu.cases import CASES, SHAPES, VARIANTS, Case, Task
from benchmarks.gpu.libraries import PROJECT, library_folders
from benchmarks.gpu.scheduler import Job
from benchmarks.gpu.stages import Stage
from benchmarks.peers.tools import NO_TELEMETRY
from ftcli.commands.doctor.checks import CHECKS

TOOLS = ("ftcli", *VARIANTS, "unsloth", "trl")
PROOFS = ("doctor", "tests", "main-job", "doctor-speed")
_GB = 1e9
_TEST_PROCESSES = 4
_PROOF_SECONDS = 1200
_HYBRID_SECONDS = 600  # its kernels are tuned, by compiling many forms of each
_FULL_TUNING_GB = 16  # the 1B model's fp32 weights and gradients, with AdamW's state
_SECONDS_ALONE = {"grpo": 120, "context-128k": 240, "context-256k": 540}


def environment(tool: str, needs_mixer_kernels: bool = False) -> dict[str, str]:
    """Returns the variables for a process of one tool."""
    path = [PROJECT, *library_folders(tool, needs_mixer_kernels), *filter(None, [os.environ.get("PYTHONPATH")])]
    return NO_TELEMETRY | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",
        "TRL_EXPERIMENTAL_SILENCE": "1",
        "TQDM_DISABLE": "1",
        "UNSLOTH_CPU_COMPILE": "0",  # in a rehearsal it would take a minute a job
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",  # ftcli's default, which the peers get too
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
    }


def all_jobs(task: Task, data: Path) -> list[Job]:
    """Returns every job. `task` has the settings that they share."""
    jobs = [_job("rows", "prepare_rows", replace(task, subject=str(data))), _model(task, "1b"), *_proofs(task, data)]
    for name, case in CASES.items():
        if not any(job.name == f"model-{case.model}" for job in jobs):
            jobs.append(_model(task, case.model))
        if case.is_context and not any(job.name == "doctor-speed" for job in jobs):
            jobs.append(_doctor("doctor-speed", task, of_speed=True))
        jobs += [_training(replace(task, subject=name), tool) for tool in _tools(case)]
    return jobs


def chosen_jobs(jobs: Sequence[Job], patterns: Sequence[str]) -> set[str]:
    """Returns the names of the jobs that match a pattern, or belong to a case that is named."""
    chosen = set()
    for pattern in patterns:
        names = {job.name for job in jobs if fnmatch(job.name, pattern) or fnmatch(job.name, f"{pattern}.*")}
        if not names:
            sys.exit(f"--only: no job is called {pattern}.\n  They are {', '.join(job.name for job in jobs)}.")
        chosen |= names
    return chosen


def with_preparations(jobs: Sequence[Job], names: set[str]) -> list[Job]:
    """Returns the named jobs, and the jobs that make their models and rows."""
    needed = {name for job in jobs if job.name in names for name in job.after if is_preparation(name)}
    kept = names | needed
    return [replace(job, after=tuple(name for name in job.after if name in kept)) for job in jobs if job.name in kept]


def is_preparation(name: str) -> bool:
    return name == "rows" or name.startswith("model-")


def _job(name: str, module: str, task: Task, tool: str = "ftcli") -> Job:
    command = [sys.executable, "-m", f"{__package__}.{module}", task.to_json()]
    needs_mixer_kernels = task.on_gpu and name.startswith("hybrid.")
    return Job(name, command, environment(tool, needs_mixer_kernels) | _empty_caches(task, name))


def _empty_caches(task: Task, name: str) -> dict[str, str]:
    """Gives a job caches in its working directory, so that no job's start is shortened by another's compiling."""
    folder = Path(task.scratch, "jobs", name)
    variables = ("FTCLI_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "HF_DATASETS_CACHE")
    return {variable: str(folder / variable.lower()) for variable in variables}


def _model(task: Task, model: str) -> Job:
    job = _job(f"model-{model}", "prepare_model", replace(task, subject=model))
    return replace(job, memory={Stage.LOAD: SHAPES[model].weights_gb * _GB})


def _proofs(task: Task, data: Path) -> Iterator[Job]:
    yield _doctor("doctor", task, of_speed=False)

    files = [path for path in sorted(PROJECT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in path.read_text()]
    command = [sys.executable, "-m", "pytest", *map(str, files), "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-k", "not test_every_check_passes"]  # the doctor jobs run those checks
    processes = min(_TEST_PROCESSES, os.cpu_count() or 1)
    yield Job(
        "tests",
        [*command, f"--numprocesses={processes}", "--basetemp=temporary"],
        environment("ftcli") | _empty_caches(task, "tests") | {"FTCLI_TEST_GPU": "1"},
        memory={Stage.START: 2 * processes * _GB},
        cores=processes,
        seconds=_PROOF_SECONDS,
    )

    main_job = _job("main-job", "main_job", replace(task, subject=str(data)))
    memory = {Stage.LOAD: 8 * _GB}
    yield replace(main_job, memory=memory, cores=2, after=("rows", "model-1b"), seconds=_PROOF_SECONDS)


def _doctor(name: str, task: Task, of_speed: bool) -> Job:
    """Returns a job of doctor's checks. Those of speed need much memory, so they are a later job."""
    checks = [f"--only={check}" for check in CHECKS if check.endswith("speed") == of_speed]
    return Job(
        name,
        [sys.executable, "-m", "ftcli", "doctor", *checks],
        environment("ftcli") | _empty_caches(task, name),
        memory={Stage.START: (40 if of_speed else 2) * _GB},
        seconds=_PROOF_SECONDS,
    )


def _tools(case: Case) -> list[str]:
    return [tool for tool in TOOLS if tool not in VARIANTS or tool in case.variants]


def _training(task: Task, tool: str) -> Job:
    """Returns a tool's job on a case. Out of memory, it gets the whole GPU, and a peer then gets checkpointing."""
    case = task.case
    is_peer = tool in ("unsloth", "trl")
    task = replace(task, variant=tool if tool in VARIANTS else "")
    if case.is_context:
        attempts = [replace(task, has_whole_gpu=True, checkpointing=True)]
    else:
        attempts = [task, replace(task, has_whole_gpu=True)]
        if is_peer:
            attempts.append(replace(task, has_whole_gpu=True, checkpointing=True))

    job = None
    for attempt in reversed(attempts):
        library = tool if is_peer else "ftcli"
        job = replace(
            _job(f"{task.subject}.{tool}", f"with_{library}", attempt, library),
            memory=_memory(attempt, is_peer),
            after=("rows", f"model-{case.model}", *_shorter_context(task.subject, tool)),
            seconds=_HYBRID_SECONDS if case.model == "hybrid" else Job.seconds,
            seconds_alone=_SECONDS_ALONE.get(task.subject, Job.seconds_alone),
            if_out_of_memory=job,
        )
    assert job
    return job


def _memory(task: Task, is_peer: bool) -> dict[Stage, float]:
    shape = SHAPES[task.case.model]
    weights = shape.weights_gb + (_FULL_TUNING_GB if task.case.method == "full" else 0)
    peak = weights + shape.peer_step_gb if is_peer else task.case.ftcli_gb
    if task.has_whole_gpu:
        peak = inf
    return {Stage.LOAD: weights * _GB, Stage.TRAIN: peak * _GB}


def _shorter_context(name: str, tool: str) -> list[str]:
    """Returns the job that must fit before this length is tried, if there is one."""
    contexts = [other for other, case in CASES.items() if case.is_context]
    if name not in contexts[1:]:
        return []
    return [f"{contexts[contexts.index(name) - 1]}.{tool}"]
