"""Uploading an export to the hub."""

import glob
import os
import shlex
import subprocess
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..utils.errors import InputError
from .flatten import PACKAGE
from .manifest import MANIFEST, Manifest, checksum
from .model_files import EDITABLE, LOADED, MODELFILE, find_files, matching


def require_repo_id(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"{repo!r} is no name for a repository. Write it as USER/NAME. {error}") from None


def upload(folder: Path, repo: str, private: bool) -> str:
    """Upload the export in `folder` to `repo`, which is created if need be, and return its address."""
    files, edits = _files_to_upload(folder)
    api = HfApi()
    try:
        repo = _open(api, repo, private)
        kept, stale = _sort_remote_files(api, repo, files, edits)
        # These are patterns, so each name is escaped to match only itself.
        api.upload_folder(
            repo_id=repo,
            folder_path=folder,
            allow_patterns=[glob.escape(name) for name in sorted(files - kept)],
            delete_patterns=[glob.escape(name) for name in sorted(stale)] or None,
            commit_message="Upload the model",
        )
    except InputError as error:
        raise InputError(f"{error} The export is complete in {folder}.") from None
    except Exception as error:  # The client's own errors, its HTTP library's and its storage backend's.
        command = [PACKAGE, "export", str(folder), "--push", repo, *([] if private else ["--public"])]
        raise OSError(
            f"the upload to {repo} failed: {_reason(error)} The export is complete in {folder}; to try again, run "
            f"`{subprocess.list2cmdline(command) if os.name == 'nt' else shlex.join(command)}`."
        ) from error
    for name in sorted(kept & files):
        warnings.warn(
            f"{repo} keeps its own {name}, since it may have been edited. To replace it with {folder / name}, delete "
            "it on the hub and upload again.",
            stacklevel=2,
        )
    return f"{api.endpoint}/{repo}"


def _files_to_upload(folder: Path) -> tuple[set[str], set[str]]:
    """The export's files, and those of them that the user has edited. The manifest records these edits."""
    if (manifest := Manifest.find(folder)) is None:
        raise InputError(f"{folder} is not the folder of an export. Name an OUT to export it to.")
    editable = find_files(folder, EDITABLE) - (
        {MODELFILE} - {*manifest.checksums}
    )  # A Modelfile of the user's stays here.
    files = {*manifest.files} - matching(manifest.files, EDITABLE) | editable
    if missing := sorted(name for name in files if not (folder / name).is_file()):
        raise InputError(f"the export in {folder} lacks {missing[0]}. Export the model again.")
    if added := sorted(find_files(folder, LOADED) - files):
        raise InputError(f"{added[0]} was added to the export in {folder}, and changes the model. Name a new OUT.")
    edits = {name: checksum(folder / name) for name in sorted(editable) if manifest.is_edited(folder, name)}
    if MANIFEST in files and edits != manifest.uploaded_edits:
        replace(manifest, uploaded_edits=edits).write(folder)
    return files, set(edits)


def _open(api: HfApi, repo: str, private: bool) -> str:
    """Create `repo` or check that it may be written to, and return its full name."""
    try:
        return api.create_repo(repo, private=private).repo_id
    except HfHubHTTPError as error:
        # A token may allow writing to one repository, but not creating any.
        if _status(error) != 409 and not (_status(error) == 403 and api.repo_exists(repo)):
            raise
    repo = repo if "/" in repo else f"{api.whoami()['name']}/{repo}"
    if private and not api.model_info(repo).private:
        raise InputError(f"{repo} exists and is public, so nothing was uploaded. Pass `--public` to publish there.")
    return repo


def _sort_remote_files(api: HfApi, repo: str, files: set[str], edits: set[str]) -> tuple[set[str], set[str]]:
    """The repository's edited files, which the upload of `files` must keep, and the earlier model's, which it deletes.

    An edit that was uploaded from here gives way to a newer one among `edits`. An edit made on the hub never does.
    """
    remote = set(api.list_repo_files(repo))
    kept = matching(remote, EDITABLE)
    with tempfile.TemporaryDirectory() as cache:

        def download(name: str) -> Path:
            return Path(api.hf_hub_download(repo, name, cache_dir=cache))

        earlier = Manifest.read(download(MANIFEST)) if MANIFEST in remote else Manifest()
        for name in kept & {*earlier.checksums, *earlier.uploaded_edits}:
            known = (earlier.checksums.get(name), earlier.uploaded_edits.get(name) if name in edits else None)
            if checksum(download(name)) in known:
                kept.remove(name)
    return kept, (matching(remote, LOADED) | remote.intersection(earlier.files)) - files - kept


def _status(error: BaseException | None) -> int | None:
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _reason(error: Exception) -> str:
    if _status(error) in (401, 403):
        return "the hub refused the token. Log in with `hf auth login` or set HF_TOKEN, with write access."
    return (str(error).strip() or type(error).__name__).partition("\n")[0].rstrip(".") + "."
