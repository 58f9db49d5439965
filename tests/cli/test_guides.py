"""The README and each guide work when they are followed from top to bottom, with tiny models and made-up rows.

A guide's `sh` blocks are run. A `yaml`, `python`, `csv` or `jsonl` block is saved under the last file name of that
type in the text before it. `text` blocks show output, and `bash` blocks need another program or machine.
"""

import json
import re
import runpy
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests
import vision
import yaml
from conftest import ftcli
from toys import save_for_head, save_model, tiny_model

ROOT = Path(__file__).parents[2]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"), key=lambda page: (page.stem != "first-fine-tune", page))
SUFFIXES = {"yaml": "yaml", "python": "py", "csv": "csv", "jsonl": "jsonl"}
HUB_NAME = re.compile(r"(HuggingFaceTB|Qwen|sentence-transformers|cross-encoder)/[\w.-]+")
COPIES = 12  # of each row that a guide shows


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """Returns a function that puts a tiny model of the same kind in place of each Hub name in a text."""
    folder = tmp_path_factory.mktemp("models")
    save_model(tiny_model(max_position_embeddings=32768), folder / "decoder")
    save_for_head("bert", folder / "encoder")
    vision.save_vlm("smolvlm", folder / "vision")

    def kind(name):
        return "encoder" if "MiniLM" in name else "vision" if "VLM" in name else "decoder"

    return lambda text: HUB_NAME.sub(lambda name: str(folder / kind(name[0])), text)


def blocks(page):
    """Yields each fenced block's language and text, and all the prose before it."""
    prose = ""
    for before, language, text in re.findall(r"(.*?)^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        prose += before
        yield language, text, prose


def commands(block):
    """Yields each command as its words. A command goes on after a backslash, or within quotes."""
    for command in re.split(r"\n(?=ftcli |curl )", block.replace("\\\n", "")):
        yield shlex.split(command, comments=True)


def more_rows(name, text):
    """Returns many distinct rows, made from the few that a guide shows by numbering their first long text."""
    lines = text.splitlines()
    header = [lines.pop(0)] if name.endswith(".csv") else []
    first_text = r'^("?)' if header else r'(": ")(?=[^"]+ [^"]+ )'
    rows = [re.sub(first_text, rf"\g<1>{name[0]}{copy} ", line, count=1) for copy in range(COPIES) for line in lines]
    return "\n".join([*header, *rows]) + "\n"


def for_few_rows(recipe):
    """Yields the overrides that fit a recipe to a few rows, and to a model that never stops writing."""
    keys = yaml.safe_load(Path(recipe).read_text())
    if isinstance(keys["data"].get("eval"), int | float):
        yield "data.eval=4"
    if "sampling" in keys.get("trainer", {}):
        yield "trainer.sampling.max_new_tokens=8"


class Reader:
    """Does what a page says, in the working directory."""

    def __init__(self, stand_in, closing):
        self.stand_in = stand_in
        self.closing = closing
        self.url = None

    def save(self, name, text):
        path = Path(name)
        if path.suffix in (".yaml", ".py"):
            path.write_text(self.stand_in(text))
        elif not path.exists():  # or else a command has written the whole file
            path.write_text(more_rows(name, text))
        for image in re.findall(r"[\w/-]+\.(?:png|jpg)", text):
            Path(image).parent.mkdir(exist_ok=True)
            vision.noise(40, 24).save(image)
        if path.suffix == ".py":
            runpy.run_path(name)

    def run(self, program, command, *arguments):
        arguments = list(map(self.stand_in, arguments))
        if program == "curl":
            self.request([command, *arguments])
        elif command == "serve":
            self.serve(arguments)
        elif command == "train":
            # A teacher must learn to end its answers, or none of them is kept.
            length = "optimizer.learning_rate=0.03" if arguments[0] == "teacher.yaml" else "trainer.max_steps=2"
            ftcli("train", *arguments, length, "trainer.measure_drift=false", *for_few_rows(arguments[0]))
        elif command in ("preprocess", "plan"):
            ftcli(command, *arguments, *for_few_rows(arguments[0]))
        else:
            ftcli(command, *arguments)
        if command == "init":
            for recipe in Path().glob("*.yaml"):
                recipe.write_text(self.stand_in(recipe.read_text()))

    def serve(self, arguments):
        command = [sys.executable, "-m", "ftcli", "serve", *arguments, "--port", "0"]
        server = self.closing.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.closing.callback(server.send_signal, signal.SIGINT)
        self.url = server.stdout.readline().split()[-1]

    def request(self, arguments):
        route = next(word for word in arguments if word.startswith("http")).partition("/v1")[2]
        body = json.loads(arguments[arguments.index("-d") + 1]) | {"max_tokens": 4}
        assert requests.post(self.url + route, json=body).json()["usage"]["completion_tokens"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("page", [*GUIDES, ROOT / "README.md"], ids=lambda page: page.stem)
def test_a_page_can_be_followed(page, stand_in, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as closing:
        reader = Reader(stand_in, closing)
        for language, text, prose in blocks(page):
            if language == "sh":
                for command in commands(text):
                    reader.run(*command)
            elif language in SUFFIXES:
                reader.save(re.findall(rf"`([\w/-]+\.{SUFFIXES[language]})`", prose)[-1], text)
    statuses = [json.loads(path.read_text())["status"] for path in Path("runs").glob("*/run.json")]
    assert set(statuses) == {"finished"}


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_reads_in_ten_minutes(page):
    assert len(page.read_text().split()) <= 1500  # at 150 words a minute, with the code and the output
