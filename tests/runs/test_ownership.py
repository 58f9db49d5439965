"""ftcli removes or replaces only a file that it wrote and that is unchanged."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import yaml
from conftest import REWARDS, ROWS, ftcli
from typer.testing import CliRunner

from ftcli import export
from ftcli.cli.app import app
from ftcli.commands.export.weights import WeightWriter

SHORT = ["--max-new-tokens", "2"]


@pytest.fixture
def project(project):
    project.recipe["adapter"] = {"r": 2}
    project.recipe["data"]["eval"] = 2
    project.recipe["trainer"] |= {"max_steps": 2, "save_every": 1}
    project.recipe["optimizer"] = {"schedule": "constant", "warmup": 0, "learning_rate": 0.01}
    return project


def strew(*names):
    """Writes files of the user's, and returns a check that they are still as they were."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"mine: {name}")
    return lambda: all(Path(name).read_text() == f"mine: {name}" for name in names)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_longer_run_keeps_the_users_files_and_its_own_samples(project):
    Path("rewards.py").write_text(REWARDS)
    sampling = {"max_new_tokens": 3}
    project.recipe["trainer"] |= {"type": "grpo", "rewards": ["rewards.py:even"], "group_size": 2, "sampling": sampling}
    project.run("train")
    ftcli("export", "run")
    intact, first = strew("run/model/model.gguf", "run/model.partial/notes.txt"), Path("run/samples.jsonl").read_text()
    said = project.run("train", "trainer.max_steps=4").stderr
    assert intact() and "still holds your model.gguf" in said and "export has earlier weights" in said
    assert first and Path("run/samples.jsonl").read_text().startswith(first)


@pytest.mark.parametrize("output", ["run", "."])
@pytest.mark.slow_after(1)
def test_overwrite_removes_the_old_results_and_nothing_else(project, output):
    project.recipe["output_dir"] = output
    project.path = project.folder / "tickets.yaml"
    project.run("train")
    ftcli("evaluate", output, *SHORT)
    ftcli("export", output)
    places = ("export", "evaluations", "evaluations/1", "evaluations/7", "model", "checkpoints", "checkpoints/step-1")
    intact = strew(*(f"{output}/{place}/notes.txt" for place in places))
    project.run("train", f"output_dir={output}/export/nested")
    nested = contents(f"{output}/export/nested")
    project.run("train", "--overwrite", "trainer.seed=1")
    assert intact() and contents(f"{output}/export/nested") == nested
    assert sorted(os.listdir(f"{output}/export")) == ["nested", "notes.txt"]
    assert os.listdir(f"{output}/evaluations/1") == ["notes.txt"]


def test_an_edited_file_in_the_way_is_named_before_anything_changes(project):
    project.run("train")
    strew("run/model/README.md")
    before = contents("run")
    for arguments in (["--overwrite"], ["trainer.max_steps=3"]):
        assert "holds README.md" in project.run("train", *arguments, status=2).stderr
        assert contents("run") == before


@pytest.mark.slow
def test_data_inside_the_run_folder_is_kept_and_the_runs_own_files_are_not_data(project):
    project.recipe["data"]["train"] = "**/*.jsonl"
    project.run("train")
    ftcli("evaluate", "run", *SHORT)
    assert "already finished" in project.run("train").stdout
    project.write_rows(ROWS[:3], "run/evaluations/1/more.jsonl")
    project.run("train", "--overwrite")
    assert project.state()["data"]["train"]["used"] == len(ROWS) + 3 - 2
    assert len(Path("run/evaluations/1/more.jsonl").read_text().splitlines()) == 3


@pytest.mark.slow
def test_a_file_that_arrives_during_an_export_stays(project, monkeypatch):
    project.run("train")
    export("run")
    write, checks = WeightWriter.save, []
    monkeypatch.setattr(WeightWriter, "save", lambda *given: checks.append(strew("run/export/late")) or write(*given))
    export("run", overwrite=True)
    assert checks[0]() and Path("run/export/config.json").is_file()


def test_an_empty_folder_is_filled_and_not_replaced_since_it_may_be_a_mount_point(project):
    project.run("train")
    Path("disk/lost+found").mkdir(parents=True)
    inode = Path("disk").stat().st_ino
    export("run", "disk")
    assert Path("disk").stat().st_ino == inode and Path("disk/model.safetensors").is_file()


def test_no_output_replaces_an_input_or_a_trained_model(project):
    project.run("train")
    os.link("rows.jsonl", "link.jsonl")
    project.write_rows(ROWS, "asked.jsonl")
    shutil.copytree("run/model", "kept")
    before = contents(".")
    for name in ("rows.jsonl", "link.jsonl"):
        for command in ("generate", "evaluate"):
            said = ftcli(command, "run", "--data", "asked.jsonl", "-o", name, "--overwrite", status=2).stderr
            assert "is the data itself" in said
    assert "not an earlier export" in ftcli("export", "run", "-o", "kept", "--overwrite", status=2).stderr
    assert contents(".") == before


def test_an_example_overwrites_only_the_recipe_that_is_named(project):
    ftcli("init", "--example", "demo", "-o", "demo.yaml")
    intact = strew("commands.csv", "ftcli.schema.json")
    assert "commands.csv" in ftcli("init", "--example", "demo", "-o", "demo.yaml", "--overwrite", status=2).stderr
    assert intact()


def test_the_base_model_cannot_be_the_output(project, llama_folder):
    before = contents(shutil.copytree(llama_folder, "base"))
    assert "is also the base_model" in project.run("train", "base_model=base", "output_dir=base", status=2).stderr
    assert contents("base") == before


@pytest.mark.slow
def test_a_finished_run_of_the_first_release_is_used_and_replaced_without_a_manifest(project, root):
    shutil.copytree(root / "tests/stored/format-1", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("run"))
    shutil.copytree(root / "tests/stored/format-1-finished", "run")
    project.recipe = yaml.safe_load(project.path.read_text())
    intact = strew("run/model/notes.txt", "run/evaluations/1/notes.txt")
    assert "already finished" in project.run("train").stdout
    earlier = json.loads(Path("run/evaluations/1/summary.json").read_text())["metrics"]["loss"]
    now = json.loads(ftcli("evaluate", "run", *SHORT, "--json").stdout)["metrics"]["loss"]
    assert now["tuned"] == pytest.approx(earlier["tuned"], rel=1e-4)
    assert export("run", overwrite=True)["kept"] == pytest.approx(1, abs=1e-3)
    project.run("train", "--overwrite")
    assert intact() and os.listdir("run/evaluations/1") == ["notes.txt"] and not Path("run/export").exists()


COMMANDS = [
    *["train recipe.yaml trainer.max_steps={steps}"] * 3,
    *["train recipe.yaml --overwrite trainer.max_steps={steps}"] * 2,
    "train recipe.yaml --resume-from run/checkpoints/step-1",
    "evaluate run --max-new-tokens 1",
    "export run",
    "export run --overwrite",
    "export run -o served --overwrite",
    "report run",
    "generate run --data rows.jsonl --max-new-tokens 1 -o answers.jsonl",
    "init rows.jsonl -o drafted.yaml",
]
FOLDERS = [".", "served", "run", "run/model", "run/export", "run/evaluations/1"]
FOLDERS += ["run/checkpoints/step-1", "run/checkpoints/step-3"]
NAMES = ["notes.txt", "a/b.txt", "model.partial/x", "README.md", "config.json", "samples.jsonl", "report.html"]
NAMES += ["summary.json"]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow_after(1)
def test_no_sequence_of_commands_changes_or_loses_a_file_of_the_users(project, seed):
    """A file is the user's once they have written it, or edited one of ftcli's. That kind may be given another name."""
    rng, theirs, succeeded = random.Random(seed), {Path("rows.jsonl"): Path("rows.jsonl").read_bytes()}, 0
    project.run("train")
    for turn in range(20):
        own = sorted(path for path in contents("run") if path not in theirs and not path.name.startswith("."))
        path = rng.choice(own) if rng.random() < 0.3 else Path(rng.choice(FOLDERS), rng.choice(NAMES))
        path.parent.mkdir(parents=True, exist_ok=True)
        before = path.read_bytes() if path.exists() else b""
        path.write_bytes(theirs.setdefault(path, before + b" " * turn + b"\n"))

        command = rng.choice(COMMANDS).format(steps=2 + turn // 3)
        result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert result.exit_code in (0, 2), result.output
        succeeded += result.exit_code == 0
        for path, content in list(theirs.items()):
            if not path.exists() or path.read_bytes() != content:
                aside = [one for one in path.parent.glob(f"{path.name}.changed*") if one.read_bytes() == content]
                assert aside and aside[0].name in result.stderr, (command, path)
                theirs[aside[0]] = theirs.pop(path)
            elif result.exit_code and path.name in result.stderr and path.parent != Path():  # the user does as told
                theirs[path.rename(f"moved-{turn}-{len(theirs)}-{hash(path)}")] = theirs.pop(path)
    assert succeeded >= 5
