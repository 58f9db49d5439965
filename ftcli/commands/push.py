"""`ftcli push`: an export on the Hugging Face Hub, in one commit.

The Hub keeps the large files that it has been sent, committed or not. So a push that was cut off goes on from there.
"""

import os
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub import errors as hub
from huggingface_hub.utils import get_token, validate_repo_id  # type: ignore[attr-defined]

from ftcli.commands.export.card import CARD, with_evaluation
from ftcli.commands.export.exporting import export_model
from ftcli.commands.export.options import Options
from ftcli.commands.saved_run import SavedRun
from ftcli.disk.kinds import MODEL_FILE, Kind
from ftcli.disk.manifest import Manifest, manifest_of
from ftcli.errors import FtcliError, InputError, RunError, first_line, listing
from ftcli.http_client import status_behind
from ftcli.masking import masked
from ftcli.observer import Observer
from ftcli.results import Pushed

_WEIGHTS = (".safetensors", ".gguf")


def push(stored: SavedRun, repo: str, export: Path | None, public: bool, overwrite: bool, observer: Observer) -> Pushed:
    """Without `export` it is RUN/export, which is made if there is none."""
    try:
        validate_repo_id(repo)
    except hub.HFValidationError:
        raise InputError(f"{repo} is not the name of a repository.\n  Write one such as you/tickets.") from None
    if not get_token():
        raise InputError("There is no token for the Hub.\n  Run `hf auth login`, or set HF_TOKEN.")
    folder = export or stored.folder.export
    if not export and not manifest_of(folder, Kind.EXPORT).files:
        observer.note(f"Exporting to {folder} first")
        export_model(stored, folder, Options(), False, observer)
    files = _files(stored, _checked_manifest(stored, folder))
    try:
        return _upload(HfApi(), repo, files, public, overwrite, f"Step {stored.step:,}, tuned with ftcli")
    except FtcliError:
        raise
    except Exception as error:  # huggingface_hub passes on those of its HTTP and Xet clients
        raise _explained(error, repo) from error


def _checked_manifest(stored: SavedRun, folder: Path) -> Manifest:
    manifest = manifest_of(folder, Kind.EXPORT)
    again = "Make it again with `ftcli export --overwrite`."
    if not manifest.files:
        raise InputError(f"--export: {folder} is not an export.\n  Give a folder that `ftcli export` wrote.")
    if manifest.made_from != stored.fingerprint:
        what = "was made from other weights than" if manifest.made_from else "does not record that it was made from"
        raise InputError(f"{folder} {what} the run's, of step {stored.step:,}.\n  {again}")
    if fault := manifest.fault(lambda name: name.endswith(_WEIGHTS)):
        raise InputError(f"{folder} is damaged: {fault}.\n  {again}")
    return manifest


def _files(stored: SavedRun, manifest: Manifest) -> dict[str, Path | bytes]:
    """Only those that the export wrote. The card gets the latest evaluation, unless the user has edited it."""
    files: dict[str, Path | bytes] = {}
    places = [str(stored.folder.path.resolve()), *(source.path for source in stored.recipe.all_sources())]
    places = [place for place in (*places, *stored.recipe.models().values()) if os.path.isabs(place)]
    for name in manifest.files:
        path = manifest.folder / name
        if not path.is_file():
            raise InputError(f"{path} is missing.\n  Make the export again with `ftcli export --overwrite`.")
        if name.endswith(_WEIGHTS):
            files[name] = path
            continue
        content = path.read_bytes()
        if name == CARD and manifest.is_unchanged(name):
            content = with_evaluation(content.decode(), stored).encode()
        for place in (place for place in places if place.count(os.sep) > 1 and place.encode() in content):
            fix = "Take it out, or make the export again with `ftcli export --overwrite`."
            raise InputError(f"{path} names {place}, a path on this machine, so nothing was sent.\n  {fix}")
        files[name] = content
    return files


def _upload(
    api: HfApi, repo: str, files: dict[str, Path | bytes], public: bool, overwrite: bool, message: str
) -> Pushed:
    url = api.create_repo(repo, private=not public, exist_ok=True)
    info = api.model_info(url.repo_id)
    if info.private == public:
        cause = f"{url.repo_id} exists, and is {'private' if public else 'public'}."
        fix = "Leave out --public, and change that in its settings." if public else "Pass --public, or name another."
        raise InputError(f"{cause}\n  {fix}")
    there = {file.rfilename for file in info.siblings or ()}
    # Another model's shards or adapter would be loaded in place of these. GGUF files do not get in each other's way.
    has_safetensors = any(name.endswith(".safetensors") for name in files)
    stale = sorted(name for name in there - files.keys() if has_safetensors and MODEL_FILE.fullmatch(name))
    if (lost := [*sorted(there & files.keys()), *stale]) and not overwrite:
        raise InputError(f"{url.repo_id} already has {listing(lost, 3)}.\n  Pass --overwrite, or name another.")
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    size = sum(len(one) if isinstance(one, bytes) else one.stat().st_size for one in files.values())
    api.create_commit(url.repo_id, [*additions, *map(CommitOperationDelete, stale)], commit_message=message)
    return {"repo": url.repo_id, "url": str(url), "private": not public, "files": sorted(files), "bytes": size}


def _explained(error: Exception, repo: str) -> FtcliError:
    again = "Run the same command again. The files that have arrived are not sent twice."
    if not (refusal := status_behind(error)):
        return RunError(f"The push to {repo} did not finish: {masked(first_line(error))}\n  {again}")
    if refusal.http_status in (401, 403):  # a full storage quota is a 403 too
        fix = "Check the name before the slash, and run `hf auth login` with a token that may write."
        return InputError(refusal.message(f"The Hub does not let this token write to {repo}: it", fix))
    return RunError(refusal.message(f"The push to {repo} did not finish: the Hub", again))
