"""The manual's examples and links work, and the wheel holds everything that they need."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import command_table
import pytest
import yaml
from conftest import ROWS, ftcli

from ftcli import InputError, __version__, train, validate
from ftcli.cli.app import app
from ftcli.commands.init import draft
from ftcli.recipe.keys import all_keys


@pytest.fixture
def tickets(project, llama_folder, monkeypatch):
    monkeypatch.setattr(draft, "SMALL_MODEL", str(llama_folder))
    for name in ("tickets.csv", "new.csv"):
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])


@pytest.mark.slow
def test_the_manuals_python_runs(tickets, root):
    exec((root / "docs/how-to/using.md").read_text().split("```python")[1].split("```")[0], names := {})
    assert len(names["answers"]) == len(ROWS) and names["gain"].keys() == {"value", "low", "high"}
    assert "learning_rate: 0.001" in Path(names["run"], "recipe.yaml").read_text()
    with pytest.raises(InputError, match=r"Did you mean trainer\.seed|Did you mean seed"):
        train(names["recipe"], ["trainer.sede=1"])


def first_recipe(page):
    return page.read_text().split("```yaml")[1].split("```")[0]


def test_the_manuals_recipes_are_valid(tickets, root):
    Path("shown.yaml").write_text(first_recipe(root / "docs/reference/annotated-recipe.md"))
    assert validate("shown.yaml").adapter.r == 16
    shipped = yaml.safe_load((root / "recipes/demo/demo.yaml").read_text())
    assert yaml.safe_load(first_recipe(root / "README.md")) == shipped


def test_the_manual_names_real_keys_and_files(root):
    ours = re.findall(
        r"^\| `([\w.]+)", (root / "docs/how-to/migrating.md").read_text().partition("## The names")[2], re.MULTILINE
    )
    assert len(ours) > 20 and set(ours) <= {".".join(key) for key in all_keys()}
    files = re.findall(
        r"^\| `([\w/]+(?:/|\.py))`", (root / "docs/development/architecture.md").read_text(), re.MULTILINE
    )
    assert len(files) > 20 and all((root / "ftcli" / name).exists() for name in files if "name.py" not in name)


def test_every_link_in_the_manual_leads_somewhere(root):
    for page in (*root.glob("*.md"), *root.glob("docs/**/*.md")):
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.is_file(), (page, name)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in titles], (page, anchor)


def test_the_pages_that_the_source_names_exist_and_the_flags_page_is_current(root):
    source = "".join(path.read_text() for path in root.glob("ftcli/**/*.py"))
    assert all((root / name).is_file() for name in re.findall(r"docs/[\w/-]+\.md", source))
    assert (root / "docs/reference/commands.md").read_text() == command_table.page(), "run make generated"


def test_help_has_examples_and_the_shell_completes_commands():
    for name in (command.callback.__name__ for command in app.registered_commands):
        assert f"ftcli {name} " in ftcli(name, "--help").stdout.partition("Examples:")[2]
    assert ftcli("--version").stdout == f"ftcli {__version__}\n"
    asking = os.environ | {"_FTCLI_COMPLETE": "complete_bash", "COMP_WORDS": "ftcli e", "COMP_CWORD": "1"}
    assert subprocess.check_output([sys.executable, "-m", "ftcli"], env=asking).split() == [b"evaluate", b"export"]


@pytest.mark.slow
def test_the_built_wheel_works_outside_the_checkout(project, root):
    def run(*command, **options):
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", str(root))
    (wheel,) = (project.folder / "dist").iterdir()
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", str(wheel))
    environment = os.environ | {"PYTHONPATH": str(project.folder / "site")}
    assert str(project.folder) in run(sys.executable, "-c", "import ftcli; print(ftcli.__file__)", env=environment)
    run("site/bin/ftcli", "init", "--example", "muon", env=environment)
    overrides = [f"base_model={project.recipe['base_model']}", "trainer.max_steps=1"]
    run("site/bin/ftcli", "train", "muon.yaml", *overrides, env=environment)
    run("site/bin/ftcli", "report", "runs/muon", env=environment)
    assert (
        Path("runs/muon/model/model.safetensors").is_file() and "<polyline" in Path("runs/muon/report.html").read_text()
    )
