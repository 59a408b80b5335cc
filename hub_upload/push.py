"""Uploading an export to the hub."""

import shlex
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..utils.errors import InputError
from .flatten import PACKAGE
from .side_files import SETTINGS, TEMPLATES, TOKENIZER

# An earlier model's files that would be loaded in place of the new ones, or with them.
_STALE = ["model*.safetensors*", "adapter_*", "generation_config.json", f"*{PACKAGE}*.py"]
_STALE += [*SETTINGS, *TEMPLATES, *TOKENIZER]


def require_repo_id(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"{repo!r} is no name for a repository. Write it as USER/NAME. {error}") from None


def upload(folder: Path, repo: str, private: bool) -> str:
    """Upload `folder` to `repo`, which is made if need be, and return its address."""
    api, is_new = HfApi(), False
    try:
        repo, is_new = _open(api, repo, private)
        stale = None if is_new else _STALE
        api.upload_folder(repo_id=repo, folder_path=folder, delete_patterns=stale, commit_message="Upload the model")
    except InputError as error:
        raise InputError(f"{error} The export is complete in {folder}.") from None
    except Exception as error:  # The client's own errors, its HTTP library's and its storage backend's.
        deletions = [] if is_new else [f"--delete={pattern}" for pattern in _STALE]
        again = shlex.join(["hf", "upload", repo, str(folder), ".", *["--private"] * private, *deletions])
        raise OSError(
            f"the upload to {repo} failed: {_reason(error)} The export is complete in {folder}; to try again, run "
            f"`{again}`."
        ) from error
    return f"{api.endpoint}/{repo}"


def _open(api: HfApi, repo: str, private: bool) -> tuple[str, bool]:
    """The full name of `repo`, and whether it is new."""
    try:
        return api.create_repo(repo, private=private).repo_id, True
    except HfHubHTTPError as error:
        # A token may be good for one repository, and not for making others.
        if _status(error) != 409 and not (_status(error) == 403 and api.repo_exists(repo)):
            raise
    repo = repo if "/" in repo else f"{api.whoami()['name']}/{repo}"
    if private and not api.model_info(repo).private:
        raise InputError(f"{repo} exists and is public, so nothing was uploaded. Pass `--public` to publish there.")
    return repo, False


def _status(error: BaseException | None) -> int | None:
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _reason(error: Exception) -> str:
    if _status(error) in (401, 403):
        return "the hub refused the token. Log in with `hf auth login` or set HF_TOKEN, with write access."
    return (str(error).strip() or type(error).__name__).partition("\n")[0].rstrip(".") + "."
