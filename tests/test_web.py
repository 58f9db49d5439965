"""Downloads and reads in place, from servers that break off, change their file, or lack what a good server has."""

import gzip
import io
import random
import re

import pytest
from stand_in import stand_in

from ftcli import web
from ftcli.http_client import WebError
from ftcli.web import WebFile, download

BODY = random.Random(0).randbytes(10_000)
OTHER = b"?" + BODY[1:]
LONG_AGO = "Mon, 01 Jan 2024 00:00:00 GMT"


class Files:
    """Serves a file, and breaks each connection after `limit` bytes. Later requests get the `later` attributes."""

    def __init__(self, body=BODY, headers=(), limit=None, takes_ranges=True, later=()):
        self.body, self.headers, self.limit, self.takes_ranges = body, dict(headers), limit, takes_ranges
        self.later, self.starts = dict(later), []

    def __call__(self, method, path, headers, _):
        assert headers["Accept-Encoding"] == "identity"
        if method == "HEAD":
            return 200, self.body
        if self.starts:
            vars(self).update(self.later)
        span = self.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", ""))
        self.starts.append(start := int(span[1]) if span else 0)
        if span and start >= len(self.body):
            return 416, b""
        part = self.body[start : int(span[2]) + 1 if span and span[2] else None]
        framing = {"Content-Length": len(part)}
        if span:
            framing["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(self.body)}"
        return 206 if span else 200, part[: self.limit], framing | self.headers


def downloaded(files, folder, name="a.bin"):
    with stand_in(files) as url:
        download(f"{url}/{name}", folder / "copy")
    return (folder / "copy").read_bytes()


@pytest.mark.parametrize(
    ("options", "starts"),
    [
        ({"headers": {"ETag": '"1"'}, "limit": 1000}, list(range(0, 10_000, 1000))),  # more breaks than retries
        ({"headers": {"Last-Modified": LONG_AGO}, "limit": 6000}, [0, 6000]),
        ({"headers": {"ETag": '"1"', "Content-Length": None}, "limit": 6000}, [0, 6000]),
        ({"headers": {"ETag": '"1"'}, "limit": 6000, "takes_ranges": False, "later": {"limit": None}}, [0, 0]),
        ({"limit": 6000, "later": {"limit": None}}, [0, 0]),
    ],
)
def test_a_broken_download_continues(tmp_path, options, starts):
    assert downloaded(files := Files(**options), tmp_path) == BODY and files.starts == starts


@pytest.mark.parametrize(
    ("headers", "later", "words"),
    [
        ({"ETag": '"1"'}, {"body": OTHER, "headers": {"ETag": '"2"'}}, "changed the file"),
        ({"ETag": '"1"'}, {"body": BODY[:100]}, "changed the file"),
        ({"ETag": 'W/"1"'}, {"body": OTHER, "limit": None}, "changed the file"),
        ({}, {"body": OTHER, "limit": None}, "changed the file"),
        ({"ETag": '"1"'}, {"limit": 0}, "dropped the connection"),
    ],
)
def test_a_download_that_cannot_continue_leaves_the_old_copy(tmp_path, headers, later, words):
    (tmp_path / "copy").write_bytes(b"old")
    with pytest.raises(WebError, match=words):
        downloaded(Files(headers=headers, limit=6000, later=later), tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_chunked_download_continues(tmp_path):
    files = Files(headers={"ETag": '"1"'})
    chunked = 200, b"%x\r\n%b\r\n" % (100, BODY[:100]), {"Transfer-Encoding": "chunked", "Content-Length": None}

    def answer(method, path, headers, body):
        status, content, more = files(method, path, headers, body) if headers["Range"] else chunked
        return status, content, more | files.headers

    assert downloaded(answer, tmp_path) == BODY and files.starts == [100]


def test_ranges_count_the_bytes_of_a_content_encoding(tmp_path):
    packed = gzip.compress(BODY)
    headers = {"ETag": '"1"', "Content-Encoding": "gzip"}
    assert downloaded(Files(packed, headers, limit=3000), tmp_path) == BODY
    assert downloaded(Files(packed, headers), tmp_path, "a.tar.gz") == packed
    assert downloaded(Files(headers={"Content-Encoding": "aws-chunked"}), tmp_path) == BODY
    with pytest.raises(WebError, match="damaged gzip data"):
        downloaded(Files(packed[:-20], headers), tmp_path)


@pytest.mark.parametrize("options", [{"headers": {"ETag": '"1"'}, "limit": 300}, {}, {"takes_ranges": False}])
def test_seeks_and_reads_give_the_files_bytes(monkeypatch, options):
    monkeypatch.setattr(web, "_BLOCK", 500)
    chance = random.Random(0)
    with stand_in(Files(**options)) as url, io.BufferedReader(WebFile(url), 100) as file:
        assert file.seek(-8, io.SEEK_END) == len(BODY) - 8 and file.read() == BODY[-8:]
        for start in (0, *chance.sample(range(len(BODY)), 10)):
            file.seek(start)
            assert file.read(50) + file.read(1200) == BODY[start : start + 1250]


def test_only_a_far_seek_needs_ranges(monkeypatch, tmp_path):
    monkeypatch.setattr(web, "_BLOCK", 500)
    monkeypatch.setattr(web, "_LONGEST_SKIP", 1000)
    with stand_in(Files(takes_ranges=False)) as url, WebFile(url) as file:
        file.seek(5000)
        with pytest.raises(WebError, match="does not support HTTP range requests"):
            file.read(1)
    limits = iter([6000, 100, None])  # the second break comes while it skips what it has read
    headers = {"ETag": '"1"', "Content-Length": len(BODY)}
    assert downloaded(lambda *_: (200, BODY[: next(limits)], headers), tmp_path) == BODY
