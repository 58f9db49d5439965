"""Each tracker's own client reads back what a run logged, from a local store."""

import json
import sys
import threading
from contextlib import contextmanager

import pytest

from ftcli.runs import trackers

RESUMABLE = ["data.eval=2", "trainer.max_steps=4", "trainer.save_every=2"]


@pytest.fixture(autouse=True)
def _offline(project, monkeypatch):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {f"WANDB_{name}_DIR": str(project.folder / "home") for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in (settings | {"MLFLOW_TRACKING_URI": f"sqlite:///{project.folder}/mlflow.db"}).items():
        monkeypatch.setenv(name, value)


def losses(project, split="train"):
    return [(line["step"], pytest.approx(line["loss"])) for line in project.metrics(split)]


def test_tensorboard_has_each_step_once_after_a_rewind_and_may_join_late(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    project.run("train", *RESUMABLE)
    for _ in range(2):
        project.run("train", *RESUMABLE, "trackers=[tensorboard]", "--resume-from", "run/checkpoints/step-2")
        events = EventAccumulator("run/trackers/tensorboard").Reload()
        for split in ("train", "eval"):
            assert [(event.step, event.value) for event in events.Scalars(f"{split}/loss")] == losses(project, split)


@pytest.mark.slow
def test_mlflow_gets_the_recipe_and_one_run_across_a_resume(project):
    import mlflow

    project.run("train", "trackers=[mlflow]", "optimizer.schedule=constant", "optimizer.warmup=0")
    project.run("train", "trackers=[mlflow]", "optimizer.schedule=constant", "optimizer.warmup=0", "trainer.epochs=2")
    (run,) = (client := mlflow.MlflowClient()).search_runs(["0"])
    assert (run.info.run_name, run.info.status, run.data.params["trainer.batch_size"]) == ("run", "FINISHED", "4")
    assert [(one.step, one.value) for one in client.get_metric_history(run.info.run_id, "train/loss")] == losses(
        project
    )


@pytest.mark.slow
def test_wandb_writes_an_offline_run(project):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    assert "failed" not in project.run("train", "trackers=[wandb]").stderr
    wandb.teardown()
    (log,) = project.output.glob("trackers/wandb/wandb/offline-run-*/*.wandb")
    data, at, rows = log.read_bytes(), 7, []
    assert len(data) < 32768  # one block: a header, then records that each have a checksum, a length and a kind
    while at < len(data):
        size = int.from_bytes(data[at + 4 : at + 6], "little")
        record, at = Record.FromString(data[at + 7 : at + 7 + size]), at + 7 + size
        rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item})
    assert [(row["step"], row["train/loss"]) for row in rows if row] == losses(project)


@pytest.mark.parametrize("fault", ["opening", "logging", "hanging"])
def test_a_tracker_that_fails_or_hangs_costs_a_warning(project, monkeypatch, fault):
    over = threading.Event()

    @contextmanager
    def broken(target):
        if fault == "opening":
            raise ConnectionError("refused")
        yield (lambda *_: over.wait() if fault == "hanging" else 1 / 0), True

    monkeypatch.setitem(trackers._SESSIONS, "wandb", broken)
    monkeypatch.setattr(trackers, "PATIENCE", 0.1 if fault == "hanging" else 30)
    said = project.run("train", "trackers=[wandb]").stderr
    over.set()
    assert said.count("warning: The tracker wandb") == 1 and project.state()["status"] == "finished"


def test_a_tracker_that_is_not_installed_is_found_before_training(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in project.run("validate", "trackers=[wandb]", status=2).stderr
    assert "Did you mean wandb?" in project.run("validate", "trackers=[wanb]", status=2).stderr
