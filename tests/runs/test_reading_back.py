"""What is read back from a run is checked against what was written, and found again after a move."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from conftest import JUDGED, ftcli

from ftcli import RunError, evaluate
from ftcli.commands.evaluate import evaluation
from ftcli.model import base as model_base
from tests.data.sources.test_remote_data import CSV, Quiet, serving
from tests.runs.test_resume import result, stop, unbroken  # noqa: F401

SHORT = ["--max-new-tokens", "2"]


@pytest.fixture
def project(project):
    project.recipe["adapter"] = {"r": 2}
    project.recipe["data"] |= {"eval": "rows.jsonl", "on_overlap": "keep"}
    project.recipe["trainer"] |= {"max_steps": 3}
    project.recipe["optimizer"] = {"schedule": "constant", "warmup": 0, "learning_rate": 0.01}
    return project


def flip_a_bit(path):
    content = bytearray(Path(path).read_bytes())
    content[-2] ^= 0x10
    Path(path).write_bytes(content)


def losses(run):
    return json.loads(ftcli("evaluate", run, *SHORT, "--json").stdout)["metrics"]["loss"]


@pytest.mark.slow
def test_damaged_reference_scores_are_computed_again(project, stop):  # noqa: F811
    project.write_rows(JUDGED)
    project.recipe["data"] = {"train": "rows.jsonl", "eval": 2}
    project.recipe["trainer"]["type"] = "dpo"
    project.recipe["adapter"] = None
    stop(1)
    flip_a_bit("run/reference.safetensors")
    assert "computed again" in project.run("train").stderr
    assert result(project) == unbroken(project)


def test_one_changed_token_in_the_cache_is_noticed(project, monkeypatch):
    monkeypatch.setenv("FTCLI_CACHE", str(project.folder / "cache"))
    before = project.dump()
    for path in Path("cache").glob("tokens-*/ids"):
        path.write_bytes(b"\x09" + path.read_bytes()[1:])
    assert project.dump() == before


def test_a_damaged_final_adapter_is_refused_and_can_be_made_again(project):
    project.run("train")
    whole = result(project)
    flip_a_bit("run/model/adapter_model.safetensors")
    for command in (["evaluate", "run"], ["export", "run"], ["generate", "run", "Hi"], ["train", project.path]):
        assert "adapter_model.safetensors has changed" in ftcli(*command, status=2).stderr
    shutil.rmtree("run/model")
    project.run("train")
    assert result(project) == whole


@pytest.mark.slow
def test_a_run_that_is_overwritten_during_evaluate_gets_no_scores(project, monkeypatch):
    project.run("train")
    compared = evaluation.compare_scores

    def after_an_overwrite(*results):
        project.run("train", "--overwrite", "trainer.seed=1")
        return compared(*results)

    monkeypatch.setattr(evaluation, "compare_scores", after_an_overwrite)
    with pytest.raises(RunError, match="trained again"):
        evaluate("run", sampling={"max_new_tokens": 2})
    assert not Path("run/evaluations").exists()


@pytest.mark.slow
def test_a_stopped_extension_leaves_the_finished_model_in_use(project, stop):  # noqa: F811
    project.run("train")
    before = losses("run")
    stop(4, "trainer.max_steps=6")
    assert losses("run") == before
    assert "saved this model at step 3" in ftcli("export", "run").stderr


@pytest.mark.slow
def test_a_moved_project_finds_what_moved_with_it(project, llama_folder, monkeypatch, tmp_path_factory):
    shutil.copytree(llama_folder, "base")
    project.run("train", "base_model=base", "output_dir=first")
    project.run("train", "base_model=base", "adapter={path: first/model}")
    before = losses("run")
    monkeypatch.chdir(project.folder.rename(tmp_path_factory.mktemp("elsewhere") / "moved"))
    assert losses("run") == before


def test_only_a_file_that_is_part_of_the_base_blocks_a_resume_and_it_is_named(project, llama_folder, stop):  # noqa: F811
    project.recipe["base_model"] = shutil.copytree(llama_folder, "base")
    stop(1)
    Path("base/added_tokens.json").write_text("{}")
    assert "added_tokens.json is new" in project.run("train", status=2).stderr
    Path("base/added_tokens.json").rename("base/scores.json")
    assert "Resuming after step 1" in project.run("train").stderr


@pytest.mark.slow
def test_a_urls_token_is_in_no_file_of_the_run_and_in_no_output(project):
    class Private(Quiet):
        def do_GET(self):
            self.reply(200, CSV) if "token=s3cret" in self.path else self.reply(403)

    with serving(Private) as address:
        url = f"{address}/rows.csv?token=s3cret"
        project.recipe["data"] |= {"train": url, "eval": url}
        said = project.run("train").output + project.run("train").output
        said += ftcli("init", url, "-o", "drafted.yaml", "--base-model", project.recipe["base_model"]).output
    said += "".join(ftcli(*command).output for command in (["evaluate", "run", *SHORT], ["report", "run"]))
    assert "already finished" in said and "s3cret" not in said
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


@pytest.mark.slow
def test_a_report_is_renewed_when_the_run_changes(project):
    project.run("train")
    ftcli("report", "run")
    assert "rouge_l" not in Path("run/report.html").read_text()
    ftcli("evaluate", "run", *SHORT)
    evaluated = Path("run/report.html").read_text()
    project.run("train", "trainer.max_steps=4")
    assert "rouge_l" in evaluated and Path("run/report.html").read_text() != evaluated


@pytest.mark.slow
def test_a_missing_adapter_and_an_empty_state_are_called_what_they_are(project):
    project.run("train", "output_dir=first")
    project.run("train", "adapter={path: first/model}")
    shutil.rmtree("first")
    said = ftcli("evaluate", "run", status=2).stderr
    assert "does not exist" in said and "auth" not in said
    os.truncate("run/run.json", 0)
    for command in (["evaluate", "run"], ["train", project.path]):
        assert "run.json is empty or damaged" in ftcli(*command, status=2).stderr


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 1, "Free some space"),
        (RuntimeError(f"Data processing error: {os.strerror(errno.ENOSPC)} (os error 28)"), 1, "Free some space"),
        (ImportError("TimmWrapperModel requires the timm library. Run `pip install timm`."), 2, "Run pip install timm"),
    ],
)
def test_a_librarys_failure_to_open_a_model_gets_its_real_fix(project, monkeypatch, error, status, words):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(model_base.AutoConfig, "from_pretrained", fail)
    assert words in project.run("train", status=status).stderr
