"""Reads small files, naming the usual ways in which a download goes wrong."""

import json
from pathlib import Path
from typing import Any

from specc.frontend.sources.messages import refusal, refusing

FETCH_AGAIN = "download or save it again"
MAX_TEXT_BYTES = 256 << 20


def read_head(path: Path) -> bytes:
    """The first bytes of a file that is present, readable and not a placeholder."""
    with refusing(path, "cannot be read", "check its permissions"):
        if not path.exists():
            raise refusal(path, "is missing", FETCH_AGAIN)
        if not path.is_file():
            raise refusal(path, "is not a regular file", "put the file itself there")
        with path.open("rb") as file:
            head = file.read(64)
    if not head:
        raise refusal(path, "is empty", FETCH_AGAIN)
    if head.startswith(b"version https://git-lfs"):
        raise refusal(path, "is a Git LFS pointer, not the file itself", "run `git lfs pull` in its folder")
    return head


def read_text(path: Path) -> str:
    read_head(path)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise refusal(
            path, f"is over the {MAX_TEXT_BYTES >> 20} MiB limit for text", "check that it is the right file"
        )
    with refusing(path, "is not UTF-8 text", FETCH_AGAIN):
        return path.read_text(encoding="utf-8-sig")


def read_json_object(path: Path) -> dict[str, Any]:
    with refusing(path, "is not valid JSON", FETCH_AGAIN):
        value = json.loads(read_text(path))
    if not isinstance(value, dict):
        raise refusal(path, "does not hold a JSON object", FETCH_AGAIN)
    return value


def is_present(path: Path) -> bool:
    """True for a dangling link too, so that it is reported instead of passed over."""
    return path.exists() or path.is_symlink()


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if is_present(path) else {}


def read_shard_index(path: Path) -> dict[str, str]:
    shard_of = read_json_object(path).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise refusal(path, "has no weight_map", FETCH_AGAIN)
    for shard in shard_of.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise refusal(path, f"names the shard {shard!r}, which is not a file in its folder", FETCH_AGAIN)
    return shard_of
