"""`ftcli push`, against a stand-in for the Hub that speaks its Git LFS protocol."""

import base64
import json
from pathlib import Path

import pytest
import yaml
from conftest import QUERIES, ROWS, ftcli
from huggingface_hub import constants
from safetensors.torch import load
from stand_in import stand_in
from toys import save_model, tiny_model

from ftcli import evaluate, export, push, report


class Hub:
    """With one repository, you/tickets."""

    def __init__(self):
        self.url, self.private = "", None
        self.files, self.blobs, self.received, self.room = {}, {}, [], 1000

    def __call__(self, method, path, headers, body):
        if path.startswith("/blobs/"):
            if len(self.blobs) >= self.room:
                return 400, {"error": "The line is down."}
            self.blobs[path[7:]] = body
            self.received.append(path)
            return 200, {}
        if headers["Authorization"] != "Bearer hf_ours":
            return 401, {"error": "Who?"}
        match path.partition("?")[0].removeprefix("/api/models/you/tickets"):
            case "/api/repos/create":
                asked = json.loads(body)
                if self.private is None:
                    self.private = asked.get("private", asked.get("visibility") == "private")
                return 200, {"url": f"{self.url}/you/tickets"}
            case "":
                siblings = [{"rfilename": name} for name in self.files]
                return 200, {"id": "you/tickets", "private": self.private, "siblings": siblings}
            case "/preupload/main":
                paths = [file["path"] for file in json.loads(body)["files"]]
                modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
                return 200, {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            case "/you/tickets.git/info/lfs/objects/batch":
                return 200, {"objects": list(map(self.wanted, json.loads(body)["objects"]))}
            case "/commit/main":
                self.commit(map(json.loads, body.splitlines()))
                return 200, {"commitUrl": f"{self.url}/you/tickets/commit/1", "commitOid": "1"}
        return 200, {}  # to the check of a card's metadata

    def wanted(self, blob):
        upload = {"actions": {"upload": {"href": f"{self.url}/blobs/{blob['oid']}"}}}
        return blob if blob["oid"] in self.blobs else blob | upload

    def commit(self, lines):
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "file":
                self.files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                self.files[value["path"]] = self.blobs[value["oid"]]
            elif key == "deletedFile":
                del self.files[value["path"]]


@pytest.fixture
def hub(project, monkeypatch):
    base = save_model(tiny_model(), project.folder / "base")
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\nTheirs.\n")
    project.run("train", "base_model=base", "adapter.r=2", "trainer.max_steps=2", "data.eval=2", "data.system=Sort.")
    with stand_in(hub := Hub()) as hub.url:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_ours")
        yield hub


@pytest.mark.parametrize("adapter_only", [False, True])
@pytest.mark.slow_after(1)
def test_it_is_private_and_has_a_card_with_nothing_of_this_machine(project, hub, adapter_only):
    export("run", adapter_only=adapter_only)
    Path("run/export/notes.txt").write_text("mine")
    loss = evaluate("run", sampling={"max_new_tokens": 2})["metrics"]["loss"]["tuned"]["value"]
    result = push("run", "you/tickets")
    assert result["private"] and hub.private and result["files"] == sorted(hub.files) and "notes.txt" not in hub.files
    weights = "adapter_model.safetensors" if adapter_only else "model.safetensors"
    assert hub.files[weights] == Path("run/export", weights).read_bytes()
    card = hub.files["README.md"].decode()
    assert yaml.safe_load(card.split("---")[1])["license"] == "apache-2.0"
    recipe = yaml.safe_load(card.split("```yaml")[1].split("```")[0])
    assert (recipe["base_model"]["name"], recipe["adapter"]["r"], recipe["data"]["system"]) == ("base", 2, "Sort.")
    assert f"| {loss:.4g} (" in card
    for private in (str(project.folder.parent), "hf_ours", *(row["text"] for row in ROWS)):
        assert not any(private.encode() in content for content in hub.files.values())


def test_an_embedding_model_is_pushed_with_its_pooling(project, hub):
    project.write_rows(QUERIES)
    project.run("train", "base_model=base", "data={train: rows.jsonl}", "trainer.type=embed", "--overwrite")
    export("run")
    push("run", "you/tickets")
    assert json.loads(hub.files["1_Pooling/config.json"])["pooling_mode_lasttoken"]
    assert yaml.safe_load(hub.files["README.md"].decode().split("---")[1])["library_name"] == "sentence-transformers"


def test_a_push_that_was_cut_off_goes_on_and_none_replaces_files_unasked(hub):
    export("run", shard_size="0.03MB")
    shards = sorted(path.name for path in Path("run/export").glob("*.safetensors"))
    hub.room = 1
    assert "Run the same command again" in ftcli("push", "run", "you/tickets", status=1).stderr
    assert not hub.files and 0 < len(hub.blobs) < len(shards)
    hub.room = 1000
    ftcli("push", "run", "you/tickets")
    assert len(hub.received) == len(shards) and all(load(hub.files[name]) for name in shards)

    hub.files["theirs.txt"] = b"kept"
    export("run", overwrite=True)
    assert "--overwrite" in ftcli("push", "run", "you/tickets", status=2).stderr
    ftcli("push", "run", "you/tickets", "--overwrite")
    assert [name for name in hub.files if "safetensors" in name] == ["model.safetensors"] and "theirs.txt" in hub.files


def test_only_what_was_made_from_these_weights_on_new_rows_is_published(project, hub):
    export("run", "served")
    rows = [{"text": f"Case {i}", "who": f"ada{i}@example.com", "category": f'{{"Ada {i}": 1}}'} for i in range(6)]
    project.write_rows(rows)
    filtered = "data.train.where={who: {not: ada0@example.com}}"
    project.run(
        "train", "base_model=base", "adapter.r=2", "trainer.max_steps=2", "data.eval=2", filtered, "--overwrite"
    )
    assert "other weights" in ftcli("push", "run", "you/tickets", "--export", "served", status=2).stderr

    brief = {"max_new_tokens": 1}
    project.write_rows([rows[0] | {"text": f"New {i}"} for i in range(3)], "new.jsonl")
    held_out = evaluate("run", sampling=brief)
    assert any(name.startswith("field/Ada") for name in held_out["metrics"])
    evaluate("run", data="new.jsonl", sampling=brief)
    assert "on 3 rows of new.jsonl" in report("run").read_text()
    project.write_rows(rows[:1], "new.jsonl")  # so that evaluation is out of date
    trained = [rows[int(line["source"].split(":")[1]) - 1] for line in project.dump("data.eval=2", filtered)]
    assert evaluate("run", data=trained, sampling=brief)["trained_rows"] == 3
    push("run", "you/tickets")
    card = hub.files["README.md"].decode()
    assert "On 2 rows of the recipe's `data.eval`" in card
    assert f"| {held_out['metrics']['loss']['tuned']['value']:.4g} (" in card
    assert "json_match" in card and "ada0" not in card and "Ada" not in card
    assert "on 2 rows of rows.jsonl (held out)" in Path("run/report.html").read_text()


@pytest.mark.slow
def test_what_would_go_wrong_is_refused_before_anything_is_sent(project, hub, monkeypatch):
    def said(*arguments):
        return ftcli("push", "run", *arguments, status=2).stderr

    hub.private = False
    assert "is public" in said("you/tickets") and Path("run/export/config.json").is_file()
    assert "not the name of a repository" in said("you/a/b")
    assert "is not an export" in said("you/tickets", "--export", "base")
    export("run", "other")
    Path("other/README.md").write_text(f"Trained on {project.folder / 'rows.jsonl'}")
    assert "a path on this machine" in said("you/tickets", "--export", "other")
    Path("other/model.safetensors").write_bytes(b"cut")
    assert "is damaged" in said("you/tickets", "--export", "other")
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    assert "does not let this token write" in said("you/tickets")
    assert not hub.files and not hub.blobs
