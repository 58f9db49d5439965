"""Digests of contents, outputs that two commands want, and stored recipes in a project that has moved."""

import errno
import json
import shutil
from pathlib import Path

import pytest
from conftest import ROWS, ftcli

from ftcli import InputError, RunError, export, preprocess, validate
from ftcli.commands.generate.tables import write_rows
from ftcli.disk import fingerprint
from ftcli.disk.staging import claimed
from ftcli.recipe.load import dump_recipe
from ftcli.recipe.locations import Move


def test_the_digest_of_code_covers_the_modules_that_it_imports_and_no_others(tmp_path):
    files = {
        "main.py": "import json, near\ndef f():\n    from package.inner import x",
        "near.py": "import main",
        "package/inner.py": "from . import last",
        "package/last.py": "",
        "unused.py": "",
    }
    (tmp_path / "package").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for name, text in files.items():
        before = fingerprint.code_digest(tmp_path / "main.py")
        (tmp_path / name).write_text(f"{text}\nx = 1")
        assert (fingerprint.code_digest(tmp_path / "main.py") != before) == (name != "unused.py"), name


@pytest.mark.parametrize(("budget", "changed"), [(1000, 1), (64, 40)], ids=["read whole", "read in blocks"])
def test_the_digest_of_a_corpus_sees_a_change_anywhere_that_is_longer_than_its_gaps(
    tmp_path, monkeypatch, budget, changed
):
    monkeypatch.setattr(fingerprint, "_BLOCK", 8)
    monkeypatch.setattr(fingerprint, "CORPUS_BYTES", budget)
    paths = [tmp_path / name for name in "abcd"]

    def digest(content):
        for path, start, stop in zip(paths, (0, 3, 3, 90), (3, 3, 90, 250), strict=True):
            path.write_bytes(content[start:stop])
        return fingerprint.corpus_digest(paths)

    plain = digest(bytes(250))
    assert digest(bytes(250)) == plain
    for start in range(0, 251 - changed, 7):
        assert digest(bytes(start) + b"x" * changed + bytes(250 - start - changed)) != plain, start


def test_a_file_is_replaced_only_by_a_whole_file(tmp_path):
    def rows():
        yield {"generated": "new"}
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "answers.jsonl").write_text("old")
    with pytest.raises(RunError, match="No space"):
        write_rows(path, rows(), [])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_copied_project_trains_from_and_into_the_copy_and_an_output_has_one_writer(project):
    project.write_rows([row | {"tag": "a" if i else "B"} for i, row in enumerate(ROWS)])
    project.run("train", "trainer.max_steps=1", "data.eval=2", "data.train.where={tag: {not: B}}")
    with claimed(Path("out")), pytest.raises(InputError, match="Another command is writing"):
        export("run", "out")
    with claimed(Path("out.csv")):
        said = ftcli("generate", "run", "--data", "rows.jsonl", "-o", "out.csv", status=2).stderr
    assert "Another command is writing" in said and not list(Path().glob("*out.*"))

    original = Path("run/model/model.safetensors").read_bytes()
    copy = shutil.copytree(project.folder, project.folder.with_name("copied"))
    overridden = validate(copy / "run/recipe.yaml", [f"data.train={project.folder / 'rows.jsonl'}"])
    assert overridden.data.train.path == str(project.folder / "rows.jsonl")
    with (copy / "run/recipe.yaml").open("a") as file:
        file.write("# An edited recipe is not written again, so it keeps the original's paths.\n")
    for rate in (0.1, 0.2):
        ftcli("train", copy / "run/recipe.yaml", f"optimizer.learning_rate={rate}", "--overwrite")
    assert validate(shutil.copy("run/recipe.yaml", copy / "second.yaml")).output_dir == Path("runs/second").absolute()
    renamed = validate(shutil.copytree("run", copy / "renamed") / "recipe.yaml")
    assert (renamed.output_dir, renamed.data.train.path) == (copy / "renamed", str(copy / "rows.jsonl"))
    assert Path("run/model/model.safetensors").read_bytes() == original
    assert (copy / "run/model/model.safetensors").read_bytes() != original
    assert json.loads((copy / "run/run.json").read_text())["recipe"]["data"]["train"]["path"] == str(
        copy / "rows.jsonl"
    )


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_the_recipe_of_an_earlier_release_works_where_it_now_lies(root, tmp_path, name):
    home = shutil.copytree(root / "tests/stored" / name, tmp_path / "moved")
    recipe = validate(home / "run/recipe.yaml")
    found = recipe.output_dir, recipe.base_model.name, recipe.data.train.path
    assert found == (home / "run", str(home / "base"), str(home / "rows.jsonl"))


def test_a_run_that_moves_alone_does_not_take_a_namesake_for_its_data(tmp_path):
    for name in ("project/rows.csv", "rows.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    move = Move(tmp_path / "project/runs/x", tmp_path / "archive/x")
    assert move.follow(tmp_path / "project/rows.csv") == tmp_path / "project/rows.csv"


def test_a_stored_recipe_holds_a_large_file_of_values(project):
    Path("labels.json").write_text(json.dumps({f"{i}": "x" for i in range(11_000)} | {"one": "x"}))
    recipe = validate(project.save(), ["data.map.category=labels.json", "data.on_error=skip"])
    Path("stored.yaml").write_text(dump_recipe(recipe))
    assert validate("stored.yaml") == recipe


def test_a_run_from_before_a_key_goes_on_as_it_began(project):
    project.write_rows([ROWS[0] | {"tag": "no"}, *(row | {"tag": "No"} for row in ROWS[1:])])
    project.write_rows(ROWS[1:2], "test.jsonl")
    project.recipe["data"] |= {"train": {"path": "rows.jsonl", "where": {"tag": {"not": "no"}}}, "eval": "test.jsonl"}
    project.recipe["optimizer"] = {"schedule": "constant", "warmup": 0}
    project.run("train", "data.on_overlap=keep", "data.train.match=exact", "trainer.max_steps=1")
    state = project.state()
    del state["recipe"]["data"]["on_overlap"], state["recipe"]["data"]["train"]["match"]
    del state["recipe"]["preprocessing"]["ignore_message_keys"]
    Path("run/run.json").write_text(json.dumps(state))
    Path("run/recipe.yaml").write_text(json.dumps(state["recipe"]))
    assert preprocess("run/recipe.yaml", ["output_dir=other"])["train"]["used"] == 10
    assert validate("run/recipe.yaml").preprocessing.ignore_message_keys == "all"
    assert "keeps none" in project.run("validate", "output_dir=other", status=2).stderr
    said = project.run("train", "trainer.max_steps=2").stderr
    assert "Using 10 of 11 train rows" in said and "Resuming" in said and "other tokens" not in said
