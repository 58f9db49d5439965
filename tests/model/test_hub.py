"""Models that cannot be fetched or trusted, against a stand-in Hub on loopback."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants
from toys import save_model, tiny_model


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        code = self.path.split("/")[2]  # the model's name says how it fails
        self.send_response({"GatedRepo": 401, "RepoNotFound": 401, "RevisionNotFound": 404}.get(code, 404))
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    def point_at(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    return point_at


@pytest.mark.parametrize(
    ("name", "words"),
    [("GatedRepo", "Accept its terms"), ("RepoNotFound", "Check the spelling"), ("RevisionNotFound", "no revision v9")],
)
def test_a_model_that_the_hub_refuses(project, point_at, name, words):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        point_at(server.server_port)
        said = project.run("train", f"base_model=owner/{name}", "base_model.revision=v9", status=2).stderr
        server.shutdown()
    assert f"owner/{name}" in said and words in said


def test_no_network(project, point_at):
    with socket.socket() as deaf:  # bound and not listening, so connections are refused
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1])
        assert "cannot be reached" in project.run("train", "base_model=owner/model", status=1).stderr


CUSTOM = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({marker!r}).touch()
class Config(LlamaConfig):
    model_type = "homemade"
class Model(LlamaForCausalLM):
    config_class = Config
"""


def test_a_models_own_code_runs_only_when_trusted(project, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(project.folder / "modules"))
    base, marker = save_model(tiny_model(), project.folder / "base"), project.folder / "ran"
    (base / "homemade.py").write_text(CUSTOM.format(marker=str(marker)))
    config = json.loads((base / "config.json").read_text())
    classes = {"AutoConfig": "homemade.Config", "AutoModelForCausalLM": "homemade.Model"}
    (base / "config.json").write_text(json.dumps(config | {"model_type": "homemade", "auto_map": classes}))
    assert "base_model.trust_remote_code" in project.run("train", "base_model=base", status=2).stderr
    assert not marker.exists()
    project.run("train", "base_model=base", "base_model.trust_remote_code=true")
    assert marker.exists() and (project.output / "model/homemade.py").exists()
