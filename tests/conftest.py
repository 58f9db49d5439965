import gc
import json
import os
from collections import Counter
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # in the commands that tests start, too
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
if not os.environ.get("FTCLI_TEST_GPU"):  # only the tests that are marked gpu allow for its rounding and its paths
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch
import yaml
from hypothesis import settings
from toys import save_model, tiny_model
from transformers import AutoTokenizer
from typer.testing import CliRunner

from ftcli import http_client
from ftcli.cli.app import app

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny models gain nothing from more

TIMES = {"seconds", "waiting_seconds", "tokens_per_second", "matrix_share", "idle_share"}  # among the metrics
ROWS = [
    {
        "text": f"Question {i}: where is " + "my parcel " * (i % 4),
        "category": " ".join(["one", "two", "six"][: i % 3 + 1]),
    }
    for i in range(11)
]
ON_TRAINING_ROWS = ("data.eval=rows.jsonl", "data.on_overlap=keep")

JUDGED = [
    {"prompt": row["text"], "chosen": row["category"], "rejected": "billing" + " seven" * (i % 5), "label": i % 3 > 0}
    for i, row in enumerate(ROWS)
]
QUERIES = [
    {
        "query": row["text"],
        "positive": f"Answer {i}: the parcel left" + " on Monday" * (i % 3),
        "negative": [f"{i} {word}" + " seven" * (i % 5) for word in ("billing", "account")],
    }
    for i, row in enumerate(ROWS)
]
REWARDS = """
def even(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
"""


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if marker := item.get_closest_marker("slow_after"):
            seen[item.function] += 1
            if seen[item.function] > marker.args[0]:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(http_client, "POLICY", http_client.POLICY.new(backoff_factor=0, backoff_jitter=0))


def ftcli(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "Traceback" not in result.output
    return result


def untimed(line):
    return {key: value for key, value in line.items() if key not in TIMES}


class Project:
    """A folder with a recipe and its data, and the command line to run on it."""

    def __init__(self, folder, model):
        self.folder, self.path, self.output = folder, folder / "recipe.yaml", folder / "run"
        self.recipe = {
            "base_model": str(model),
            "data": {"train": "rows.jsonl", "prompt": "{text}", "completion": "{category}"},
            "trainer": {"batch_size": 4, "precision": "fp32"},
            "output_dir": "run",
        }
        self.write_rows(ROWS)

    def write_rows(self, rows, name="rows.jsonl"):
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def save(self):
        recipe = self.recipe
        if isinstance(recipe.get("trainer"), dict):  # measuring drift would take longer than most of these runs
            recipe = recipe | {"trainer": {"measure_drift": False} | recipe["trainer"]}
        self.path.write_text(yaml.safe_dump(recipe))
        return str(self.path)

    def run(self, command, *arguments, status=0):
        return ftcli(command, self.save(), *arguments, status=status)

    def report(self, *arguments):
        return json.loads(self.run("preprocess", "--json", *arguments).stdout)

    def dump(self, *arguments):
        self.run("preprocess", "--dump", "dump.jsonl", *arguments)
        return [json.loads(line) for line in (self.folder / "dump.jsonl").read_text().splitlines()]

    def metrics(self, split="train", output=None):
        lines = map(json.loads, ((output or self.output) / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line["split"] == split]

    def state(self):
        return json.loads((self.output / "run.json").read_text())


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["FTCLI_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _quick_collections():
    """`evaluate` and `export` collect garbage, which would go through all that the libraries and earlier tests hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return save_model(tiny_model(), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def project(tmp_path, llama_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, llama_folder)


@pytest.fixture(scope="session")
def smol_tokenizer():
    try:
        return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("SmolLM2's tokenizer cannot be downloaded")


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parent.parent
