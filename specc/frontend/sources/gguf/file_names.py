"""What the names of GGUF files say: their shards, their quantization, and which are models. No torch."""

import re
from collections import Counter
from collections.abc import Iterable

from specc.frontend.sources.messages import refusal, some_of
from specc.runtime.errors import SpeccError

SUFFIX = ".gguf"
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_QUANTIZATION = re.compile(r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|(?:MX|NV)FP4\w*)", re.I)
_DRAFTER = re.compile(r"(?<![a-z\d])(?:mtp|dflash2?|dspark|eagle3?|draft(?:er)?)(?![a-z\d])")
_MOST_LISTED = 40


def shards(name: str) -> list[str]:
    """All the files of the model that this one belongs to, in order."""
    if not (found := _SHARD.fullmatch(name)):
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[2]}{SUFFIX}" for number in range(1, max(int(found[2]), 1) + 1)]


def choose(paths: Iterable[str], repo: str, wanted: str) -> list[str]:
    """The shards of the one model that `wanted` names: by its quantization, its name or a part of that."""
    present = {path for path in paths if path.endswith(SUFFIX)}
    files = {_stem(path): shards(path) for path in sorted(present)}
    if not (models := _models(present, repo)):
        raise refusal(repo, "has no GGUF model", f"leave out :{wanted}")
    found = _matches(_stem(wanted), list(files) if _DRAFTER.search(wanted.lower()) else models)
    if len(found) != 1:
        cause = f"has {'several GGUF models' if found else 'no GGUF model'} for {wanted}"
        raise refusal(repo, cause, _how_to_choose(repo, found or models, models))
    if missing := set(files[found[0]]) - present:
        raise refusal(repo, f"lacks {some_of(missing)}", "choose another quantization")
    return files[found[0]]


def unchosen(paths: Iterable[str], repo: str) -> SpeccError:
    if not (models := _models(paths, repo)):
        return refusal(repo, "has no language model", "name another repository")
    return refusal(repo, "has only GGUF weights", _how_to_choose(repo, models, models))


def _models(paths: Iterable[str], repo: str) -> list[str]:
    """Without the drafters, unless the repository has nothing else."""
    stems = sorted({_stem(path) for path in paths if path.endswith(SUFFIX)})
    usable = [stem for stem in stems if not _is_accessory(stem)]
    return [stem for stem in usable if not _is_drafter(stem, repo)] or usable


def _stem(path: str) -> str:
    return found[1] if (found := _SHARD.fullmatch(path)) else path.removesuffix(SUFFIX)


def _base(stem: str) -> str:
    return stem.rpartition("/")[2].lower()


def _label(stem: str) -> str:
    return str([stem, *_QUANTIZATION.findall(stem)][-1])


def _is_accessory(stem: str) -> bool:
    """A vision projector, or the statistics that the files were quantized with."""
    return "mmproj" in stem.lower() or ("imatrix" in stem.lower() and _label(stem) == stem)


def _is_drafter(stem: str, repo: str) -> bool:
    """The models of a repository called NAME-MTP have the word in their names too, but not in front."""
    words = set(_DRAFTER.findall(stem.lower())) - set(_DRAFTER.findall(repo.lower()))
    return bool(words or _DRAFTER.match(_base(stem)))


def _matches(wanted: str, stems: list[str]) -> list[str]:
    """The closest only, so that Q4_K_M is not also UD-Q4_K_M."""
    wanted = wanted.lower()
    part = re.compile(rf"(?<![a-z\d]){re.escape(wanted)}(?!\w)")
    return (
        [stem for stem in stems if stem.lower() == wanted]
        or [stem for stem in stems if wanted in (_base(stem), _label(stem).lower())]
        or [stem for stem in stems if part.search(stem.lower())]
    )


def _how_to_choose(repo: str, listed: list[str], models: list[str]) -> str:
    counts = Counter(_label(stem).lower() for stem in models)
    choices = [
        _label(stem) if counts[_label(stem).lower()] == 1 and stem in models else stem for stem in listed
    ]
    return f"name one as {repo}:QUANT, where QUANT is one of {some_of(choices, _MOST_LISTED)}"
