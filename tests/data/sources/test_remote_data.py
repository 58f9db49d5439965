"""URLs and Hub data sets, against fsspec's memory file system and stand-ins on loopback."""

import hashlib
import io
import json
import re
import socket
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from conftest import ROWS
from huggingface_hub import HfFileSystem, constants
from stand_in import stand_in

from ftcli.data.sources import urls
from tests.commands.test_dry_run import targets

CSV = b"text,category\nq,007\nr,NA\n"


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


class Quiet(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if status == 200 and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    do_POST = do_HEAD

    def log_message(self, *_):
        pass


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_files_globs_and_folders_behind_a_url(project):
    memory = fsspec.filesystem("memory")
    memory.pipe({"/set/train.csv": CSV, "/set/test.parquet": parquet(ROWS[:1])})
    for url in ("memory://set/train.csv", "memory://set/*.csv", "memory://set"):
        assert targets(project.dump(f"data.train={url}")) == ["007", "NA"]
    assert project.report("data.eval=memory://set")["eval"]["used"] == 1
    memory.pipe("/set/train.csv", CSV.replace(b"007", b"008"))
    assert targets(project.dump("data.train=memory://set")) == ["008", "NA"]
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk("memory://saved")
    assert project.report("data.train=memory://saved")["train"]["used"] == len(ROWS)
    assert "does not exist" in project.run("preprocess", "data.train=memory://gone.csv", status=2).stderr


def test_a_web_file_is_fetched_again_only_when_its_tag_changes(project):
    state, fetched = {"body": CSV}, []

    class Web(Quiet):
        def do_GET(self):
            fetched.append(self.command)
            self.reply(200, state["body"], ETag=hashlib.sha1(state["body"]).hexdigest())

    with serving(Web) as address:
        project.recipe["data"]["train"] = f"{address}/rows.csv?signature=secret"
        assert [targets(project.dump()) for _ in range(2)] == [["007", "NA"]] * 2 and fetched.count("GET") == 1
        state["body"] = CSV.replace(b"NA", b"no")
        assert targets(project.dump()) == ["007", "no"]
        assert "secret" not in project.run("train").output + (project.output / "model/README.md").read_text()


def test_a_file_in_an_archive_on_the_web(project):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
        files.writestr("rows.csv", CSV)
    with stand_in(lambda *_: (200, archive.getvalue())) as address:
        assert targets(project.dump(f"data.train=zip://rows.csv::{address}/all.zip")) == ["007", "NA"]


@pytest.mark.parametrize(
    ("answer", "status", "words"),
    [
        (404, 2, "does not exist: the server answered 404"),
        (403, 2, "may not be read: the server answered 403"),
        (429, 1, "could not be fetched: the server answered 429"),
    ],
)
def test_a_status_is_reported_with_its_own_cause(project, answer, status, words):
    with stand_in(lambda *_: (answer, b"Its words")) as address:
        said = project.run("preprocess", f"data.train={address}/rows.csv", status=status).stderr
    assert words in said and "Its words" in said


@pytest.mark.parametrize(("url", "package"), [("s3://bucket/a.csv", "s3fs"), ("gs://bucket/a.csv", "gcsfs")])
def test_a_missing_package_is_named(project, monkeypatch, url, package):
    monkeypatch.setattr(urls, "find_spec", lambda _: None)
    assert f"pip install {package}" in project.run("validate", f"data.train={url}", status=2).stderr


FIRST, SECOND, TEXT_ONLY = "a" * 40, "b" * 40, "d" * 40
CONFIGS = [
    {
        "config_name": name,
        "data_files": [{"split": split, "path": f"{name}-{split}.{kind}"} for split in ("train", "test")],
    }
    for name, kind in (("typed", "parquet"), ("text", "csv"))
]
FILES = {
    "README.md": f"---\n{yaml.safe_dump({'configs': CONFIGS})}---\n".encode(),
    "typed-train.parquet": parquet(ROWS),
    "typed-test.parquet": parquet(ROWS[:2]),
    "text-train.csv": CSV,
    "text-test.csv": CSV,
}
COMMITS = {FIRST: FILES, SECOND: FILES | {"typed-train.parquet": parquet(ROWS[:5])}}
COMMITS[TEXT_ONLY] = FILES | {"README.md": f"---\n{yaml.safe_dump({'configs': CONFIGS[1:]})}---\n".encode()}


class Hub(Quiet):
    main = FIRST

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        path = unquote(urlsplit(self.path).path).removeprefix("/api")
        if not path.startswith("/datasets/owner/set"):
            return self.reply(401, X_Error_Code="RepoNotFound")
        _, verb, revision, name, *_ = [*path.removeprefix("/datasets/owner/set").split("/"), "", "", ""]
        commit = Hub.main if revision in ("", "main") else revision
        if commit not in COMMITS:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        files = COMMITS[commit]
        listed = [
            {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()} for n, b in files.items()
        ]
        if name and name not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if verb == "resolve":
            return self.reply(200, files[name], ETag=hashlib.sha1(files[name]).hexdigest(), X_Repo_Commit=commit)
        if verb in ("tree", "paths-info"):
            return self.reply(200, [one for one in listed if verb == "tree" or one["path"] in body])
        return self.reply(200, {"id": "owner/set", "sha": commit, "siblings": [{"rfilename": name} for name in files]})


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    def point_at(endpoint):
        HfFileSystem.clear_instance_cache()
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", endpoint)
        monkeypatch.setattr(
            datasets.config, "HUB_DATASETS_URL", endpoint + "/datasets/{repo_id}/resolve/{revision}/{path}"
        )

    for name, value in {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}.items():
        monkeypatch.setattr(constants, name, value)
    # The viewer and the download counter are on other hosts, which tests must not reach.
    settings = {"HF_DATASETS_CACHE": tmp_path / "sets", "USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}
    for name, value in (settings | {"DOWNLOADED_DATASETS_PATH": tmp_path / "downloads"}).items():
        monkeypatch.setattr(datasets.config, name, value)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    monkeypatch.setattr(Hub, "main", FIRST)
    monkeypatch.setenv("FTCLI_CACHE", str(tmp_path / "cache"))
    return point_at


@pytest.fixture
def hub(point_at, project):
    project.recipe["data"]["train"] = {"path": "owner/set", "config": "typed"}
    with serving(Hub) as address:
        point_at(address)
        yield


def test_a_hub_data_sets_config_split_and_revision(project, hub):
    report = project.report("data.eval={path: owner/set, config: typed}", "data.on_overlap=keep")
    assert (report["train"]["used"], report["eval"]["used"], report["eval"]["sources"][0]["split"]) == (11, 2, "test")
    assert project.report(f"data.train.revision={SECOND}")["train"]["used"] == 5
    assert project.report("data.train.split=train[:3]")["train"]["used"] == 3
    assert targets(project.dump("data.train.config=text")) == ["007", "NA"]
    sliced = ["data.train.config=text", "data.train.split=train[50%:]+test[:1]", f"data.train.revision={TEXT_ONLY}"]
    assert targets(project.dump(*sliced)) == ["NA", "007"]
    assert "parsed by datasets" in project.report(*sliced, "data.train.parser=datasets")["warnings"][0]


@pytest.mark.parametrize("config", ["typed", "text"])
@pytest.mark.slow_after(1)
def test_a_hub_data_set_streams_without_being_downloaded(project, hub, tmp_path, config):
    settings = [f"data.train.config={config}", "data.shuffle=false", "trainer={max_steps: 2, batch_size: 1}"]
    project.run("train", *settings, "data.train.streaming=true")
    assert not [path for path in tmp_path.rglob("*-train*") if path.is_file()]
    assert project.state()["recipe"]["data"]["train"]["revision"] == FIRST
    project.run("train", *settings, "output_dir=whole")
    whole = project.metrics(output=project.folder / "whole")
    assert [line["loss"] for line in project.metrics()] == [line["loss"] for line in whole]
    said = project.run("preprocess", *settings, "data.train.streaming=true", "data.train.split=train[:3]", status=2)
    assert "cannot be streamed" in said.stderr


def test_a_web_file_streams_and_a_failure_keeps_its_secret(project):
    status = [200]

    class Web(Quiet):
        def do_GET(self):
            self.reply(status[0], parquet(ROWS))

    with serving(Web) as address:
        project.recipe["data"]["train"] = {"path": f"{address}/rows.parquet?signature=secret", "streaming": True}
        assert "11 rows read" in project.run("train", "trainer.max_steps=2").stdout
        status[0] = 503
        said = project.run("train", "trainer.max_steps=2", "--overwrite", status=1).output
    assert "rows.parquet could not be streamed" in said and "secret" not in said


def test_a_run_keeps_the_data_sets_commit(project, hub):
    project.run("train")
    assert yaml.safe_load((project.output / "recipe.yaml").read_text())["data"]["train"]["revision"] == FIRST
    Hub.main = SECOND
    assert "already finished" in project.run("train").stdout
    assert "Using 5 of 5" in project.run("train", "--overwrite").stderr


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.train=owner/other", "nor a data set that you can read"),
        ("data.train.config=null", "Set config to one of 'typed', 'text'"),
        ("data.train.config=typo", "has no config named typo"),
        ("data.train.split=dev", "one of train, test"),
        ("data.train.revision=v9", "has no revision v9"),
    ],
)
def test_what_the_hub_does_not_have(project, hub, override, words):
    assert words in project.run("preprocess", override, status=2).stderr


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.slow_after(1)
def test_a_busy_hub_is_named_as_the_cause_and_the_cache_stands_in(project, hub, point_at, status):
    expected = project.dump()
    with stand_in(lambda *_: (status, {"error": "Slow down."})) as address:
        point_at(address)
        assert project.dump() == expected
        for source in ("owner/new", "hf://datasets/owner/new/a.csv", "hf://datasets/owner/new/*.csv"):
            assert f"answered {status}" in project.run("preprocess", f"data.train={source}", status=1).stderr
        assert f"answered {status}" in project.run("preprocess", "base_model=owner/model", status=1).stderr


def test_without_a_network_a_data_set_comes_from_the_cache_or_is_a_failure(project, hub, point_at):
    choices = [[], ["data.train.config=text"], [f"data.train.revision={FIRST}"]]
    expected = [project.dump(*choice) for choice in choices[:2]]
    with socket.socket() as deaf:  # bound and not listening, so connections are refused
        deaf.bind(("127.0.0.1", 0))
        point_at(address := f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert [project.dump(*choice) for choice in choices] == [*expected, expected[0]]
        assert "cannot be reached" in project.run("preprocess", f"data.train.revision={SECOND}", status=1).stderr
        assert "cannot be reached" in project.run("preprocess", "data.train=owner/new", status=1).stderr
        assert "could not be fetched" in project.run("preprocess", f"data.train={address}/a.csv", status=1).stderr
