"""Checkpoints and resuming, in one process."""

import errno
import json
import os
import shutil
import signal
import time
from types import SimpleNamespace

import pytest
import torch
import yaml
from conftest import ROWS, untimed
from filelock import FileLock
from safetensors.torch import load_file
from toys import save_model, tiny_model

from ftcli.cli.progress import Display
from ftcli.recipe.load import load_recipe
from ftcli.runs import checkpoints
from ftcli.runs.folder import RunFolder
from ftcli.runs.resume import Request, with_pinned_defaults
from ftcli.training import loop
from ftcli.training.step import Stepper


@pytest.fixture
def project(project):
    """Two epochs of three steps, with dropout."""
    project.recipe["adapter"] = {"r": 4, "dropout": 0.2}
    project.recipe["data"]["eval"] = 2
    project.recipe["trainer"] |= {"epochs": 2, "eval_every": 2}
    project.recipe["optimizer"] = {"learning_rate": 0.01}
    return project


@pytest.fixture
def stop(project, monkeypatch):
    """Runs `train` and sends this process a real signal while the given step is logged."""

    def stop(step, *arguments, number=signal.SIGTERM):
        def metrics(self, line, total_steps):
            if line["step"] == step:
                os.kill(os.getpid(), number)
                time.sleep(0.2)

        with monkeypatch.context() as patch:
            patch.setattr(Display, "metrics", metrics)
            return project.run("train", *arguments, status=128 + number)

    return stop


def result(project, output="run"):
    folder = project.folder / output
    lines = [untimed(json.loads(line)) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return lines, [path.read_bytes() for path in folder.glob("model/*.safetensors")]


def unbroken(project, *arguments):
    project.run("train", *arguments, "output_dir=unbroken", "--overwrite")
    return result(project, "unbroken")


def saved_steps(project, output="run"):
    return sorted(path.name for path in (project.folder / output).glob("checkpoints/*"))


@pytest.mark.parametrize("step", [0, 2, 3, 6])
@pytest.mark.parametrize("kind", ["lora", "full", "sgd", "fp16"])
@pytest.mark.slow_after(3)
def test_stop_and_resume_is_bit_exact(project, stop, kind, step, monkeypatch):
    monkeypatch.setattr(checkpoints, "FILE_BYTES", 20_000)
    monkeypatch.setattr("ftcli.training.step.LossScale.GROW_AFTER", 2)
    if kind == "full":
        project.recipe |= {
            "adapter": None,
            "base_model": str(save_model(tiny_model(attention_dropout=0.3), project.folder / "m")),
        }
    extra = {"sgd": ["optimizer.type=sgd", "optimizer.momentum=0.9"], "fp16": ["trainer.precision=fp16"]}.get(kind, [])
    assert f"Stopped after step {step} of 6" in stop(step, *extra).stdout
    assert (project.state()["status"], len(project.metrics())) == ("stopped", step)
    assert not (project.output / "model").exists()
    assert (f"Resuming after step {step}" in project.run("train", *extra).stderr) == bool(step)
    assert result(project) == unbroken(project, *extra)


def test_sigint_saves_too_and_json_says_so(project, stop):
    assert json.loads(stop(1, "--json", number=signal.SIGINT).stdout)["status"] == "stopped"
    assert saved_steps(project) == ["step-1"]


def test_a_finished_run_says_so_and_changes_nothing(project):
    first = json.loads(project.run("train", "--json").stdout)
    written = {path: path.stat().st_mtime_ns for path in project.output.rglob("*") if path.name != ".lock"}
    assert "already finished" in project.run("train").stdout
    assert json.loads(project.run("train", "--json").stdout) == first | {"already_finished": True}
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert "save_dtype" in project.run("train", "trainer.save_dtype=bf16", status=2).stderr


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optimizer.learning_rate=0.02", "optimizer.learning_rate was 0.01 and is 0.02"),
        ("trainer.batch_size=2", "trainer.batch_size was 4 and is 2"),
        ("adapter=null", "adapter.type was lora and is unset"),
        ("data.eval=3", "data.eval.hold_out"),
        ("trainer.epochs=3", "its length was 6 steps and is 9"),
        ("trainer.precision=bf16", "trainer.precision"),
    ],
)
def test_a_change_that_affects_the_result_is_refused_by_name(project, stop, override, words):
    stop(2)
    assert words in project.run("train", override, status=2).stderr
    assert (project.state()["status"], saved_steps(project)) == ("stopped", ["step-2"])


def test_files_count_by_their_contents_and_not_their_place(project, stop):
    stop(2)
    save_model(tiny_model(initializer_range=0.1), project.folder / "other")
    assert "base_model has other contents" in project.run("train", "base_model=other", status=2).stderr
    project.write_rows([ROWS[0] | {"category": "six"}, *ROWS[1:]], "edited.jsonl")
    assert "data.train has other contents" in project.run("train", "data.train=edited.jsonl", status=2).stderr
    shutil.copytree(project.recipe["base_model"], project.folder / "moved")
    project.write_rows(ROWS, "moved.jsonl")
    project.output.rename(project.folder / "elsewhere")
    assert (
        "Resuming" in project.run("train", "base_model=moved", "data.train=moved.jsonl", "output_dir=elsewhere").stderr
    )


@pytest.mark.slow
def test_memory_knobs_may_change(project, stop):
    project.recipe["adapter"]["dropout"] = 0
    stop(2)
    knobs = ["trainer.micro_batch_tokens=1", "trainer.activation_checkpointing=true", "trainer.save_every=1"]
    project.run("train", *knobs)
    expected = [line["loss"] for line in unbroken(project)[0]]
    assert [line["loss"] for line in result(project)[0]] == pytest.approx(expected, rel=1e-5)


def test_a_run_keeps_the_hub_commit_that_it_began_with(project, stop):
    stop(2)
    state = project.state()
    state["recipe"]["base_model"] |= {"name": "owner/model", "revision": "abc123"}
    (project.output / "run.json").write_text(json.dumps(state))
    recipe, folder = load_recipe(project.path, ["base_model=owner/model"]), RunFolder(project.output)
    assert [
        with_pinned_defaults(recipe, folder, Request(overwrite)).base_model.revision for overwrite in (False, True)
    ] == ["abc123", None]
    (project.output / "run.json").write_text(json.dumps(state | {"branch": "main"}))
    for asked, used in ("main", "abc123"), ("v2", "v2"):
        recipe = load_recipe(project.path, ["base_model=owner/model", f"base_model.revision={asked}"])
        assert with_pinned_defaults(recipe, folder, Request()).base_model.revision == used


def test_a_run_keeps_the_default_rate_that_it_began_with(project, stop, monkeypatch):
    project.recipe["optimizer"] = {"type": "muon"}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("ftcli.build.config.default_rate", lambda *_: 3e-4)
        stop(2)
    stop(3)
    shutil.copytree(project.output / "checkpoints/step-3", "alone/checkpoints/step-3")
    project.run("train")
    project.run("train", "--resume-from", "alone/checkpoints/step-3", "output_dir=moved")
    assert result(project) == result(project, "moved") == unbroken(project, "optimizer.learning_rate=3e-4")


def test_overwrite_never_deletes_the_checkpoint_that_it_resumes_from(project, stop):
    stop(2)
    shutil.copytree(project.output / "checkpoints/step-2", project.output / "checkpoints/kept/step-2")
    said = project.run("train", "--resume-from", "run/checkpoints/kept/step-2", "--overwrite", status=2).stderr
    assert "would delete" in said and saved_steps(project) == ["kept", "step-2"]


@pytest.mark.parametrize("where", ["ftcli.model.export.Exporter.save", "ftcli.training.step.Stepper.evaluate"])
def test_a_failure_after_the_last_step_loses_no_training(project, monkeypatch, where):
    evaluate = Stepper.evaluate

    def fail(self, step, term):
        if isinstance(step, int) and step < 6:
            return evaluate(self, step, term)
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(where, fail)
        assert "out of memory" in project.run("train", status=1).stderr
    assert "Resuming after step 6" in project.run("train").stderr
    assert result(project) == unbroken(project)


def test_a_finished_run_on_a_constant_schedule_can_be_made_longer(project):
    project.recipe["optimizer"] |= {"schedule": "constant", "warmup": 0.5}
    project.run("train")
    assert "Resuming after step 6" in project.run("train", "trainer.epochs=4").stderr
    assert result(project) == unbroken(project, "trainer.epochs=4", "optimizer.warmup=3")
    assert "already finished" in project.run("train", "trainer.epochs=4").stdout
    assert "can only be made longer" in project.run("train", status=2).stderr
    assert load_recipe(project.output / "recipe.yaml").optimizer.warmup == 3


@pytest.mark.slow
def test_checkpoints_by_steps_and_by_time_with_a_retention_limit(project, monkeypatch):
    project.run("train", "trainer.save_every=1", "trainer.keep_checkpoints=3")
    assert saved_steps(project) == ["step-4", "step-5", "step-6"]
    suffixes = {path.suffix for path in project.output.glob("checkpoints/*/*")}
    assert suffixes == {".json", ".safetensors"}, "nothing that is pickled"
    project.run("train", "--overwrite")
    assert saved_steps(project) == []
    clock = SimpleNamespace(monotonic=lambda: 25 * len(project.metrics()), perf_counter=time.perf_counter)
    monkeypatch.setattr(loop, "time", clock)
    project.run("train", "trainer.save_every=1min", "trainer.keep_checkpoints=9", "--overwrite")
    assert saved_steps(project) == ["step-3", "step-6"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["state-1.safetensors", "progress.json", "checksums.json"])
@pytest.mark.parametrize(
    "damage", [flip_a_bit, os.remove, lambda path: os.truncate(path, 9)], ids=["flip", "rm", "cut"]
)
@pytest.mark.slow_after(2)
def test_a_damaged_checkpoint_is_skipped_with_a_warning(project, stop, name, damage):
    stop(4, "trainer.save_every=3")
    damage(project.output / "checkpoints/step-4" / name)
    said = project.run("train").stderr
    assert "warning: Skipping the damaged checkpoint" in said and "Resuming after step 3" in said
    assert result(project) == unbroken(project)


def test_when_every_checkpoint_is_damaged_nothing_is_thrown_away(project, stop):
    stop(4)
    flip_a_bit(project.output / "checkpoints/step-4/state-1.safetensors")
    assert "--overwrite" in project.run("train", status=2).stderr
    assert (len(project.metrics()), saved_steps(project)) == (4, ["step-4"])


def test_resume_from_a_chosen_checkpoint_here_or_in_a_new_folder(project):
    project.run("train", "trainer.save_every=2", "trainer.keep_checkpoints=9")
    expected, chosen = result(project), ("--resume-from", "run/checkpoints/step-2")
    assert "Resuming after step 2" in project.run("train", *chosen, "output_dir=branch").stderr
    assert (result(project, "branch"), len(saved_steps(project))) == (expected, 3)
    assert "trainer.seed" in project.run("train", *chosen, "output_dir=b", "trainer.seed=1", status=2).stderr
    assert "step-6" in project.run("train", "--resume-from", "run/checkpoints/step-3", status=2).stderr
    assert "Resuming after step 2" in project.run("train", *chosen, "--overwrite").stderr
    assert (result(project), saved_steps(project)) == (expected, ["step-2"])


@pytest.fixture
def scripted(monkeypatch):
    """Evaluation that is best at step 2 by loss, and at step 3 by accuracy."""
    losses, accuracies = [0.1, 5, 2, 3, 2, 4, 1], [1, 0.1, 0.2, 0.5, 0.4, 0.3, 0.2]
    monkeypatch.setattr(
        Stepper, "evaluate", lambda _, step, __: {"loss": losses[step], "token_accuracy": accuracies[step]}
    )


@pytest.mark.parametrize(("metric", "best"), [("loss", 2), ("token_accuracy", 3)])
@pytest.mark.slow
def test_the_best_step_is_kept_and_saved_and_the_run_stops_early(project, stop, scripted, metric, best):
    project.recipe["trainer"] |= {"eval_every": 1, "save_every": 1, "keep_checkpoints": 1}
    project.run("train", "trainer.keep_checkpoints=9", "output_dir=all")
    project.recipe["trainer"] |= {"keep_best": metric, "early_stopping": 2}
    stop(best)
    said = project.run("train").stdout
    assert "stopped early" in said and f"that of step {best}" in said
    assert saved_steps(project) == [f"step-{best}", f"step-{best + 2}"]
    state = load_file(project.folder / f"all/checkpoints/step-{best}/state-1.safetensors")
    for name, saved in load_file(project.output / "model/adapter_model.safetensors").items():
        key = name.replace("base_model.model.", "weight/").replace(".weight", ".default.weight")
        assert torch.equal(saved, state[key])
    assert "already finished" in project.run("train").stdout


def test_two_runs_cannot_share_a_folder(project):
    with FileLock(project.output / ".lock"):
        assert "another run is using" in project.run("train", "--overwrite", status=2).stderr
    project.run("train")


@pytest.mark.slow
def test_a_full_disk_ends_the_run_with_the_last_checkpoint_intact(project, monkeypatch):
    project.recipe["trainer"] |= {"save_every": 2, "keep_checkpoints": 1}
    save_file = checkpoints.save_file

    def fill_up(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if "step-4" in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_file", fill_up)
        assert "No space left" in project.run("train", status=1).stderr
    assert (saved_steps(project), project.state()["status"]) == (["step-2"], "failed")
    project.run("train")
    assert result(project) == unbroken(project)


@pytest.mark.parametrize(("free", "command", "status"), [(100, "validate", 2), (2_000_000, "train", 1)])
def test_a_disk_too_full_for_the_model_is_refused_before_training(project, monkeypatch, free, command, status):
    project.recipe["adapter"]["r"] = 1000
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    assert "Free some" in project.run(command, status=status).stderr
    assert not project.output.exists()


def test_a_run_from_a_newer_ftcli_is_left_alone(project):
    project.run("train")
    (project.output / "run.json").write_text(json.dumps(project.state() | {"format_version": 99}))
    assert "newer ftcli" in project.run("train", status=2).stderr


@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_a_stored_run_resumes_to_the_result_that_it_had(project, root, version):
    shutil.copytree(root / "tests/stored" / version, project.folder, dirs_exist_ok=True)
    project.recipe = yaml.safe_load(project.path.read_text())
    assert "Resuming after step 2" in project.run("train").stderr
    expected = [
        json.loads(line)["loss"] for line in (project.folder / "unbroken-metrics.jsonl").read_text().splitlines()
    ]
    assert [line["loss"] for line in result(project)[0]] == pytest.approx(expected, rel=1e-4)
