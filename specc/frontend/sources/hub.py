"""Downloads the files of a Hub model that are needed, and no others."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from specc.frontend.sources import layout
from specc.frontend.sources.files import read_shard_index
from specc.frontend.sources.gguf import file_names
from specc.frontend.sources.messages import one_line, refusal, refusing
from specc.runtime.errors import SpeccError

_LISTING_TIMEOUT_SECONDS = 15


def download(repo: str, *, weights: bool, revision: str | None) -> Path:
    try:
        paths = _listing(repo, revision)
    except Exception as error:  # The HTTP client, and so its exceptions, differ between Hub releases.
        if (cached := cached_snapshot(repo, revision)) is None:
            raise _explain(repo, error) from error
        if weights and not any(each.suffix in layout.WEIGHT_SUFFIXES for each in cached.iterdir()):
            raise _explain(repo, error, "is cached without its weights") from error
        return cached

    wanted = [name for name in layout.SMALL_FILES if name in paths]
    # With nothing else to fetch, the weights say what kind of repository this is.
    if weights or not wanted:
        wanted += _weight_files(repo, paths)
    folder = _fetch_all(repo, revision, wanted)
    if wanted[-1].endswith(layout.INDEX_SUFFIX):
        for name in sorted(set(read_shard_index(folder / wanted[-1]).values())):
            _fetch(repo, folder.name, name)
    return folder


def download_gguf(repo: str, quantization: str, revision: str | None) -> Path:
    """Returns the first shard."""
    try:
        paths = _listing(repo, revision)
    except Exception as error:
        if (cached := cached_snapshot(repo, revision)) is None:
            raise _explain(repo, error) from error
        paths = [each.relative_to(cached).as_posix() for each in cached.rglob("*")]
        try:
            return cached / file_names.choose(paths, repo, quantization)[0]
        except SpeccError:
            raise _explain(repo, error, f"is cached without {quantization}") from error
    wanted = file_names.choose(paths, repo, quantization)
    return _fetch_all(repo, revision, wanted) / wanted[0]


def cached_snapshot(repo: str, revision: str | None = None) -> Path | None:
    """The copy in the local cache, found without the network. Its readers report any missing file."""
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repo, revision=revision, local_files_only=True, ignore_patterns="*"
            )
        )
    except (OSError, ValueError):
        return None


def _listing(repo: str, revision: str | None) -> list[str]:
    info = huggingface_hub.model_info(repo, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS)
    return [file.rfilename for file in info.siblings or ()]


def _weight_files(repo: str, paths: list[str]) -> list[str]:
    names = [path for path in paths if "/" not in path]
    has_gguf = any(path.endswith(file_names.SUFFIX) for path in paths)
    if has_gguf and not any(name.endswith(layout.WEIGHT_SUFFIXES) for name in names):
        raise file_names.unchosen(paths, repo)
    adapter = layout.first_of(layout.ADAPTER_WEIGHTS, names)
    if adapter is None or layout.ADAPTER_CONFIG not in names:
        return [layout.choose_weights(names, repo)]
    base = layout.first_of(layout.MODEL_WEIGHTS, names)
    return [adapter, base] if base else [adapter]


def _fetch_all(repo: str, revision: str | None, names: list[str]) -> Path:
    folder = _fetch(repo, revision, names[0])
    for name in names[1:]:
        _fetch(repo, folder.name, name)  # by commit: the branch may move meanwhile
    return folder


def _fetch(repo: str, revision: str | None, name: str) -> Path:
    """Returns the snapshot's folder."""
    with refusing(repo, "could not be downloaded", "check the network and free disk space, then try again"):
        try:
            return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision)).parents[
                name.count("/")
            ]
        except GatedRepoError as error:
            raise _explain(repo, error) from error


def _explain(repo: str, error: Exception, state: str = "is not a local path, is not cached") -> SpeccError:
    if isinstance(error, GatedRepoError):
        return refusal(repo, "is gated", "accept its terms on the Hugging Face Hub, then run `hf auth login`")
    if isinstance(error, RepositoryNotFoundError):
        return refusal(
            repo,
            "is neither a local path nor a model on the Hugging Face Hub",
            "check the spelling, or run `hf auth login` if it is private",
        )
    if isinstance(error, RevisionNotFoundError):
        return refusal(repo, "has no such revision", "name one of its branches, tags or commits")
    return refusal(
        repo,
        f"{state}, and the Hugging Face Hub did not serve it ({one_line(error)})",
        "check the name, the network and HF_HUB_OFFLINE, or name a local folder",
    )
