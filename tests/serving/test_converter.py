"""Getting llama.cpp's converter, from a server on loopback."""

import hashlib
import io
import tarfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest
from conftest import ftcli

from ftcli import InputError, RunError, export
from ftcli.serving import converter

FILES = {
    "convert_hf_to_gguf.py": "print('OtherForCausalLM')",
    "gguf-py/gguf/__init__.py": "class GGUFWriter:\n    write_header_to_file = None",
    "src/llama.cpp": "",
}


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Serves an archive whose converter knows no real model, and yields the list of the requests for it."""
    with tarfile.open(tmp_path / "source.tar.gz", "w:gz") as archive:
        for name, text in FILES.items():
            member = tarfile.TarInfo(f"package-1.0/vendor/llama.cpp/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.extend([self.path] if self.command == "GET" else [])

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(converter, "URL", f"http://127.0.0.1:{server.server_port}/source.tar.gz")
        monkeypatch.setattr(converter, "SHA256", hashlib.sha256((tmp_path / "source.tar.gz").read_bytes()).hexdigest())
        monkeypatch.setenv("FTCLI_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("PATH", str(tmp_path))
        yield requests
        server.shutdown()


@pytest.mark.slow
def test_it_is_downloaded_only_with_consent_and_again_only_if_damaged(project, downloads):
    has_run = "no converter for LlamaForCausalLM"
    project.run("train", "trainer.max_steps=1")
    assert "Pass --download-converter" in ftcli("export", "run", "--format", "gguf", status=2).stderr
    with pytest.raises(InputError, match="Pass --download-converter"):
        export("run", format="gguf", confirm=lambda question: False)
    assert not downloads

    with pytest.raises(InputError, match=has_run):
        export("run", format="gguf", confirm=lambda question: converter.URL in question)
    assert has_run in ftcli("export", "run", "--format", "gguf", status=2).stderr
    assert len(downloads) == 1
    assert not (converter.cache_folder() / "src").exists()

    (converter.cache_folder() / "convert_hf_to_gguf.py").write_text("damaged")
    assert has_run in ftcli("export", "run", "--format", "gguf", "--download-converter", status=2).stderr
    assert len(downloads) == 2


def test_another_archive_or_none_leaves_nothing_in_the_cache(downloads, tmp_path):
    (tmp_path / "source.tar.gz").write_bytes(b"changed")
    with pytest.raises(RunError, match="does not have the checksum"):
        converter.download_to_cache()
    (tmp_path / "source.tar.gz").unlink()
    with pytest.raises(RunError, match=r"(?s)404.*--llama-cpp"):
        converter.download_to_cache()
    assert not list((tmp_path / "cache").glob("converter*"))
