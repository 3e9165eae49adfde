"""Published files: whether they are on disk, at which commit, and why the hub refuses them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants

from metarank_core.errors import InputError, cause_of
from metarank_core.zoo.spec import ModelSpec

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json")
# A very long timeout is a usual way to ask for none, but the hub's HTTP client overflows past 24 days.
LONGEST_TIMEOUT = 24 * 3600
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_TIMEOUT)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, LONGEST_TIMEOUT)


class ModelUnavailable(InputError):
    """The hub does not give a model. If the cause is `temporary`, a later attempt may succeed."""

    def __init__(self, message: str, temporary: bool = False) -> None:
        super().__init__(message)
        self.temporary = temporary


class NoSuchModel(ModelUnavailable):
    """The name is wrong."""


def weights_revision(spec: ModelSpec) -> str:
    """Changes when the weights under the spec's name do. The hub is asked only if they are not on disk."""
    if spec.unavailable:
        raise ModelUnavailable(*spec.unavailable)
    if not (published := repository_of(spec)):
        return spec.weights or spec.location or spec.source
    repository, commit = published
    if commit:
        return commit
    file = cached_file(repository, WEIGHT_FILES)
    return file.parent.name if file else _locate(repository, WEIGHT_FILES, None)[1]


def repository_of(spec: ModelSpec) -> tuple[str, str | None] | None:
    """The repository of the weights and the commit that the spec pins, unless they come from elsewhere."""
    if spec.weights or "://" in (spec.location or ""):
        return None
    _, prefixed, pinned = spec.source.partition(":")
    repository, _, commit = (pinned if prefixed else spec.location or f"timm/{spec.source}").partition("@")
    return repository, commit or None


def pinned(request: str) -> tuple[str, Path]:
    """`owner/repository@commit` for a name with any revision or none, and that commit's `config.json`."""
    repository, _, revision = request.partition("@")
    config = current_config(repository, revision or None)
    return f"{repository}@{config.parent.name}", config


def cached_file(repository: str, names: Sequence[str], revision: str | None = None) -> Path | None:
    """The first of the files that is on disk. Importing the hub's client to ask it would take longer than a reply."""
    folder = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    revision = revision or "main"
    with suppress(OSError):
        revision = (folder / "refs" / revision).read_text(encoding="ascii")
    return next((file for name in names if (file := folder / "snapshots" / revision / name).is_file()), None)


def fetch(repository: str, names: Sequence[str], revision: str | None = None) -> Path:
    """The first of the files that is on disk, or else the first that the hub has."""
    return cached_file(repository, names, revision) or download(repository, names, revision)


def download(repository: str, names: Sequence[str], revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    name, _ = _locate(repository, names, revision)
    with _explaining(repository):
        return Path(hf_hub_download(repository, name, revision=revision))


def current_config(repository: str, revision: str | None) -> Path:
    """`config.json` at the repository's present commit, or the one on disk while the hub cannot be reached."""
    try:
        return download(repository, ["config.json"], revision)
    except ModelUnavailable:
        if file := cached_file(repository, ["config.json"], revision):
            return file
        raise


def _locate(repository: str, names: Sequence[str], revision: str | None) -> tuple[str, str]:
    """A file's name and commit. A download would try again for minutes, and then blame the connection."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError

    if constants.HF_HUB_OFFLINE:
        raise ModelUnavailable(f"{repository} is not on disk, and HF_HUB_OFFLINE forbids downloading it.")
    with _explaining(repository):
        for name in names:
            with suppress(EntryNotFoundError):
                url = hf_hub_url(repository, name, revision=revision)
                return name, str(get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash)
    raise NoSuchModel(f"The repository {repository} has no {' or '.join(names)}.")


@contextmanager
def _explaining(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:
        cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
        subject = f"The repository {repository}"
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            reason = f"is gated. Accept its terms at {constants.ENDPOINT}/{repository}, then run `hf auth login`"
        elif isinstance(cause, errors.RepositoryNotFoundError):
            raise NoSuchModel(f"{subject} does not exist, or is private and needs `hf auth login`.") from error
        elif isinstance(cause, errors.RevisionNotFoundError):
            raise NoSuchModel(f"{subject} has no such revision.") from error
        elif isinstance(cause, errors.HFValidationError):
            raise InputError(f"{repository!r} is neither a folder nor the name of a repository.") from error
        elif status:
            reason = f"was refused by the hub with HTTP {status}{' (too many requests)' if status == 429 else ''}"
        else:
            reason = f"could not be downloaded: {cause_of(cause)}"
        temporary = status is None or status in (408, 429) or status >= 500
        raise ModelUnavailable(f"{subject} {reason}.", temporary) from error
