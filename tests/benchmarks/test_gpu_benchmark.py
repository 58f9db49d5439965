"""The GPU benchmark: its tables, its choice of jobs, and a rehearsal."""

import json
import os
import random
import subprocess
import sys

import pytest

from benchmarks.gpu import jobs, main_job, report
from benchmarks.gpu.cases import SOURCES, Task
from benchmarks.gpu.results import Results
from benchmarks.gpu.scheduler import Result, Status

MACHINE = {"device": "H100", "on_gpu": True, "is_rehearsal": False, "memory": 80e9, "matrix_rate": 800e12}


def timed(seconds, loss=12.0, **more):
    figures = {"step_seconds": seconds, "step_tokens": 16000, "step_operations": 400e12, "peak_bytes": 55e9}
    figures |= {"losses": [loss, 11.0], "gradient_norms": [1.0, 1.0], "how": "plainly", "trained_parameters": 9, **more}
    return Result(Status.PASSED, "", {"first_step": 61.2}, figures)


def test_the_docs_get_the_figures_and_no_lead_over_a_tool_that_trained_something_else(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(report.PAGE.read_text())
    monkeypatch.setattr(report, "PAGE", page)
    profile = {"kernels": 2000, "seconds": {"products": 0.6, "attention": 0.12, "copies": 0.0, "other": 0.08}}
    results = Results.open(tmp_path / "results", MACHINE)
    results.keep("8b-long.ftcli", timed(1.0, estimated_bytes=60e9, profile=profile))
    results.keep("8b-long.unsloth", timed(1.6))
    results.keep("8b-long.trl", timed(2.0, loss=float("nan")))
    results.keep("8b-long.uncompiled", timed(1.0, trained_parameters=8))
    results.keep("8b-long.unsloth", Result(Status.CUT_OFF))  # by a later command
    race = {"race": {"8192 tokens": 0.5, "8192 tokens, without liger": 0.6}, "winner": "8192 tokens"}
    results.keep("8b-long.race", Result(Status.PASSED, figures=race))
    results.keep("qlora.ftcli", Result(Status.FAILED, "no kernel"))

    before = page.read_text()
    report.publish(Results.read(tmp_path / "results"))
    text = page.read_text()
    assert "| 8b-long | ftcli | 16,000 |  | 50% | 55.0 | 60.0 | 61 | 12.000, 11.000 |" in text
    assert "| 8b-long | Unsloth | 10,000 | 1.60x | 31% |" in text and "| TRL | 8,000 | steps differ |" in text
    assert "| 8b-long | 8192 tokens | 500.0 | yes |\n| 8b-long | 8192 tokens, without liger | 600.0 |  |" in text
    assert "| ftcli, not compiled | 16,000 | steps differ |" in text
    assert "| 2,000 | 80% | 75% | 15% | 0% | 10% | plainly |" in text and "qlora.ftcli: failed: no kernel" in text
    assert text.startswith(before.partition("<!--")[0]) and text.endswith(before.rpartition("-->")[2])
    with pytest.raises(SystemExit, match="results from H100, and this is A100"):
        Results.open(tmp_path / "results", MACHINE | {"device": "A100"})


def test_a_chosen_job_brings_its_model_and_rows_and_nothing_else(tmp_path):
    every_job = jobs.all_jobs(Task(str(tmp_path), rehearse=False, on_gpu=True, gpu_bytes=1), tmp_path)
    chosen = jobs.with_preparations(every_job, jobs.chosen_jobs(every_job, ["context-128k.trl", "doctor"]))
    assert [(job.name, job.after) for job in chosen] == [
        ("rows", ()),
        ("doctor", ()),
        ("model-8b", ()),
        ("context-128k.trl", ("rows", "model-8b")),
    ]
    with pytest.raises(SystemExit, match="no job is called 70b"):
        jobs.chosen_jobs(every_job, ["70b"])


def test_a_job_waits_only_for_earlier_jobs(tmp_path):
    """They start strictly in order, so waiting for a later job would never end."""
    earlier = set()
    for job in jobs.all_jobs(Task(str(tmp_path), rehearse=False, on_gpu=True, gpu_bytes=1), tmp_path):
        assert earlier.issuperset(job.after)
        earlier.add(job.name)


def test_the_main_job_fails_on_a_fallback_before_or_during_the_run():
    state = {"layout": "tree", "head": "chunked", "compiled": True, "flex_attention": True}
    state |= {"optimizations": ["compile", "flex", "flash2", "liger"], "race": {"without": ["training_graphs"]}}
    assert main_job.faults(state, "Running on cuda in bf16: prefix tree through FlexAttention", on_gpu=True) == []
    assert main_job.faults(state | {"race": {"without": []}}, "", True) == [
        "training_graphs did not pass the self-check"
    ]
    warning = "warning: Compiling failed (x). Going on without it"
    assert main_job.faults(state, f"step 1\n{warning}", True) == [warning]


def write_data(folder):
    rng = random.Random(0)

    def text(most):
        return " ".join(
            rng.choices(["card", "pin", "lost", "fee", "why", "my", "new", "top up"], k=rng.randint(3, most))
        )

    def turn(role, content):
        return [{"role": role, "content": content}]

    system = turn("system", text(200))
    rows = {
        "sft-dolly": lambda: {"prompt": turn("user", text(20)), "completion": turn("assistant", text(40))},
        "sft-banking": lambda: {"prompt": system + turn("user", text(9)), "completion": turn("assistant", text(3))},
        "pairs-orca": lambda: (
            {"prompt": turn("user", text(20))} | {side: turn("assistant", text(40)) for side in ("chosen", "rejected")}
        ),
        "train": lambda: {"question": text(20), "answer": "#### 1"},
    }
    for path in (folder / source for source in SOURCES):
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = [json.dumps(rows[path.stem]()) if path.suffix == ".jsonl" else text(30) for _ in range(12)]
        path.write_text("\n".join(lines))


@pytest.mark.slow
def test_a_rehearsal_trains_what_trl_trains(tmp_path, root):
    """A case of each trainer. The other jobs differ from these only in their settings, or have tests elsewhere."""
    write_data(tmp_path)
    page = report.PAGE.read_text()
    command = [sys.executable, "-m", "benchmarks.gpu", tmp_path, "--rehearse", f"--folder={tmp_path}"]
    only = ["--only", "1b-prefix", "1b-pairs", "grpo"]
    done = subprocess.run([*command, *only], cwd=root, env=os.environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    figures = {name: result.figures for name, result in Results.read(tmp_path / "results").jobs.items()}

    for case in ("1b-prefix", "1b-pairs"):
        ours, theirs = figures[f"{case}.ftcli"], figures[f"{case}.trl"]
        for key in ("losses", "gradient_norms", "step_tokens"):
            assert ours[key] == pytest.approx(theirs[key], 1e-3)
        assert ours["computed_tokens"] < theirs["computed_tokens"] == theirs["step_tokens"]
        assert ours["estimated_bytes"] and ours["profile"]["seconds"]["products"] and not ours["warnings"]
    assert figures["grpo.ftcli"]["step_tokens"] == pytest.approx(figures["grpo.trl"]["step_tokens"], 0.1)
    assert "| 1b-pairs | TRL |" in (tmp_path / "results/tables.md").read_text() and report.PAGE.read_text() == page
