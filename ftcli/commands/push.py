"""`ftcli push` uploads an export to the Hugging Face Hub, in one commit.

The Hub keeps the large files that it has been sent, committed or not. So a push that was cut off goes on from there.
"""

import os
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub import errors as hub
from huggingface_hub.utils import get_token, validate_repo_id  # type: ignore[attr-defined]

from ftcli.commands.export.card import CARD, with_evaluation
from ftcli.commands.export.exporting import export_model
from ftcli.commands.export.merging import MERGE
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


def push(run: SavedRun, repo: str, export: Path | None, public: bool, overwrite: bool, observer: Observer) -> Pushed:
    """Uploads an export of the run to `repo` on the Hub. Without `export` it is RUN/export, made if there is none."""
    try:
        validate_repo_id(repo)
    except hub.HFValidationError:
        raise InputError(f"{repo} is not the name of a repository.\n  Write one such as you/tickets.") from None
    if not get_token():
        raise InputError("There is no token for the Hub.\n  Run `hf auth login`, or set HF_TOKEN.")
    folder = export or run.folder.export
    if not export and not manifest_of(folder, Kind.EXPORT).files:
        observer.note(f"Exporting to {folder} first")
        export_model(run, folder, Options(), False, observer)
    files = _files(run, _checked_manifest(run, folder))
    try:
        return _upload(HfApi(), repo, files, public, overwrite, f"Step {run.step:,}, tuned with ftcli")
    except FtcliError:
        raise
    except Exception as error:  # huggingface_hub passes on those of its HTTP and Xet clients
        raise _explained(error, repo) from error


def _checked_manifest(run: SavedRun, folder: Path) -> Manifest:
    """Returns the export's manifest, and raises unless it was made from the run's weights and is intact."""
    manifest = manifest_of(folder, Kind.EXPORT)
    again = "Make it again with `ftcli export --overwrite`."
    if not manifest.files:
        raise InputError(f"--export: {folder} is not an export.\n  Give a folder that `ftcli export` wrote.")
    if {key: value for key, value in manifest.made_from.items() if key != MERGE} != run.fingerprint:
        what = "was made from other weights than" if manifest.made_from else "does not record that it was made from"
        raise InputError(f"{folder} {what} the run's, of step {run.step:,}.\n  {again}")
    fault = manifest.fault(lambda name: name.endswith(_WEIGHTS))
    if fault:
        raise InputError(f"{folder} is damaged: {fault}.\n  {again}")
    return manifest


def _files(run: SavedRun, manifest: Manifest) -> dict[str, Path | bytes]:
    """Returns the files to upload, which are only those that the export wrote. Raises if any names a local path.

    The card gets the latest evaluation, unless the user has edited it, or the export is a merge of several runs.
    """
    files: dict[str, Path | bytes] = {}
    local_paths = _local_paths(run)
    for name in manifest.files:
        path = manifest.folder / name
        if not path.is_file():
            raise InputError(f"{path} is missing.\n  Make the export again with `ftcli export --overwrite`.")
        if name.endswith(_WEIGHTS):
            files[name] = path
            continue
        content = path.read_bytes()
        if name == CARD and manifest.is_unchanged(name) and MERGE not in manifest.made_from:
            content = with_evaluation(content.decode(), run).encode()
        for local_path in local_paths:
            if local_path.encode() in content:
                fix = "Take it out, or make the export again with `ftcli export --overwrite`."
                raise InputError(f"{path} names {local_path}, a path on this machine, so nothing was sent.\n  {fix}")
        files[name] = content
    return files


def _local_paths(run: SavedRun) -> list[str]:
    """Returns the paths of the run, its data and its models. Those as short as /data may occur by chance."""
    sources = [source.path for source in run.recipe.all_sources()]
    paths = [str(run.folder.path.resolve()), *sources, *run.recipe.models().values()]
    return [path for path in paths if os.path.isabs(path) and path.count(os.sep) > 1]


def _upload(
    api: HfApi, repo: str, files: dict[str, Path | bytes], public: bool, overwrite: bool, message: str
) -> Pushed:
    """Commits the files, unless the repository's visibility differs or, without `overwrite`, a file would be lost."""
    url = api.create_repo(repo, private=not public, exist_ok=True)
    info = api.model_info(url.repo_id)
    if info.private == public:
        if public:
            fix = "Leave out --public, and change that in its settings."
            raise InputError(f"{url.repo_id} exists, and is private.\n  {fix}")
        raise InputError(f"{url.repo_id} exists, and is public.\n  Pass --public, or name another.")
    existing = {file.rfilename for file in info.siblings or ()}
    # Another model's shards or adapter would be loaded in place of these. GGUF files do not get in each other's way.
    has_safetensors = any(name.endswith(".safetensors") for name in files)
    stale = sorted(name for name in existing - files.keys() if has_safetensors and MODEL_FILE.fullmatch(name))
    lost = sorted(existing & files.keys()) + stale
    if lost and not overwrite:
        raise InputError(f"{url.repo_id} already has {listing(lost, 3)}.\n  Pass --overwrite, or name another.")
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    size = sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in files.values())
    api.create_commit(url.repo_id, [*additions, *map(CommitOperationDelete, stale)], commit_message=message)
    return {"repo": url.repo_id, "url": str(url), "private": not public, "files": sorted(files), "bytes": size}


def _explained(error: Exception, repo: str) -> FtcliError:
    """Returns the error to show for an exception of huggingface_hub's."""
    again = "Run the same command again. The files that have arrived are not sent twice."
    refusal = status_behind(error)
    if not refusal:
        return RunError(f"The push to {repo} did not finish: {masked(first_line(error))}\n  {again}")
    if refusal.http_status in (401, 403):  # a full storage quota is a 403 too
        fix = "Check the name before the slash, and run `hf auth login` with a token that may write."
        return InputError(refusal.message(f"The Hub does not let this token write to {repo}: it", fix))
    return RunError(refusal.message(f"The push to {repo} did not finish: the Hub", again))
