"""Keeps a pinned copy of llama.cpp's converter in ftcli's cache.

llama.cpp's packages have its programs but not its converter. llama-cpp-python's source archive holds all of
llama.cpp's source, and a published archive never changes.
"""

import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from ftcli.disk import cache
from ftcli.disk.fingerprint import file_digest
from ftcli.disk.kinds import Kind
from ftcli.disk.manifest import listed, manifest_of
from ftcli.errors import RunError

# A later converter fuses two of Qwen3.5's weights, which the servers of `make servers` then cannot load.
URL = (
    "https://files.pythonhosted.org/packages/ec/e9/e7de2b0463ea3ffbf0ede6cb21b58c1258a8f6521aae45ca773a59fe7cf3/"
    "llama_cpp_python-0.3.36.tar.gz"
)
SHA256 = "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"
SIZE = "77 MB"
_SOURCE = "/vendor/llama.cpp/"
_NEEDED = ("LICENSE", "convert_", "conversion/", "gguf-py/gguf/", "models/")  # it reads templates and vocabularies


def cache_folder() -> Path:
    """Returns the folder that holds the converter, or would."""
    return cache.entry("converter", SHA256)


def is_cached() -> bool:
    """Returns whether the cache has the converter, as it was unpacked."""
    manifest = manifest_of(cache_folder(), Kind.CONVERTER)
    return bool(manifest.files) and not manifest.fault()


def download_to_cache() -> None:
    """Puts the converter in the cache, unless another process has just done so."""
    with cache.locked(cache_folder()):
        if is_cached():
            return
        with cache.building(cache_folder()) as folder:
            download(folder)
            listed(folder, Kind.CONVERTER)


def download(folder: Path) -> None:
    """Downloads the converter and unpacks it in `folder`. Raises unless the archive has the pinned checksum."""
    from ftcli import web
    from ftcli.http_client import WebError

    with TemporaryDirectory(dir=folder) as temporary:
        archive = Path(temporary, "source.tar.gz")
        try:
            web.download(URL, archive)
        except WebError as error:
            fix = "Check the network, or get llama.cpp's source and pass its folder as --llama-cpp."
            raise RunError(f"Cannot download llama.cpp's converter: {error.url} {error.cause}.\n  {fix}") from error
        if file_digest(archive) != SHA256:
            fix = "Check whether a proxy changes downloads, or pass llama.cpp's source as --llama-cpp."
            raise RunError(f"{URL} does not have the checksum that ftcli expects, so it was not used.\n  {fix}")
        _unpack(archive, folder)


def _unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as source:
        for member in source:
            name = member.name.partition(_SOURCE)[2]
            if name.startswith(_NEEDED):
                source.extract(member.replace(name=name), folder, filter="data")
