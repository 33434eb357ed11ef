"""Replacing an artifact in one step.

Work happens in hidden siblings of the output, whose names say what a killed process left behind:

    .NAME.specc-scratch-*    nothing of value; locked for as long as its writer lives
    .NAME.specc-swapped-*    a whole artifact, just before or just after the exchange
    .NAME.specc-previous-*   the old artifact, set aside where the file system cannot exchange
"""

import ctypes
import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from specc.runtime.artifact.manifest import MANIFEST
from specc.runtime.artifact.sealing import flush_to_disk, is_artifact, listed_files
from specc.runtime.errors import SpeccError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield an empty folder to fill and seal. It becomes `output` only if the block succeeds."""
    output = Path(os.path.realpath(Path(output).expanduser()))
    with ExitStack() as stack:
        with _writing(output):
            _require_replaceable(output)
            output.parent.mkdir(parents=True, exist_ok=True)
            with _locked(output.parent):
                _clear_leftovers(output)
                scratch = _fresh_sibling(output, "scratch")
                scratch.mkdir()
                stack.enter_context(_locked(scratch))
                stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        try:
            yield scratch
        except OSError as error:
            # The block also reads models; only a lack of space is surely about the output.
            if error.errno in _OUT_OF_SPACE:
                raise _cannot_write(output, error) from error
            raise
        if not is_artifact(scratch):
            raise RuntimeError("a staged folder must be sealed before its block ends")
        with _writing(output), _locked(output.parent):
            _require_replaceable(output)
            _swap_in(scratch, output)


def restore_previous(output: Path) -> bool:
    """Put back an artifact whose writer was killed between setting it aside and replacing it."""
    output = Path(os.path.realpath(output))
    with suppress(OSError):
        if _siblings(output, "previous"):
            with _locked(output.parent):
                _clear_leftovers(output)
    return output.exists()


def _require_replaceable(output: Path) -> None:
    if not output.exists():
        return
    if not output.is_dir() or not (is_artifact(output) or not any(output.iterdir())):
        raise SpeccError(f"{output} exists and is not a specc artifact; choose another output or remove it")
    if output.is_mount() or output == Path.cwd():
        kind = "a mount point" if output.is_mount() else "the current folder"
        raise SpeccError(f"{output} is {kind}, which cannot be replaced; choose a new folder as the output")


def _swap_in(scratch: Path, output: Path) -> None:
    if not output.exists():
        scratch.rename(output)
        flush_to_disk(output.parent)
        return
    swapped = scratch.rename(_fresh_sibling(output, "swapped"))
    try:
        if not _exchange(swapped, output):
            output.rename(_fresh_sibling(output, "previous"))
            swapped.rename(output)
        flush_to_disk(output.parent)
    finally:
        _clear_leftovers(output)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically. False, with nothing changed, where that cannot be done."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _clear_leftovers(output: Path) -> None:
    """Needs the lock on the parent, which rules out a swap in progress."""
    for folder in _siblings(output, "previous") + _siblings(output, "swapped"):
        if not output.exists():
            folder.rename(output)
            continue
        # What cannot be moved now stays where it is, for the next compile to try again.
        with suppress(OSError):
            _rescue_user_files(folder, output)
            shutil.rmtree(folder.rename(_fresh_sibling(output, "scratch")))
    for folder in _siblings(output, "scratch"):
        with suppress(OSError), _locked(folder, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(folder)


def _rescue_user_files(old: Path, new: Path) -> None:
    # If the old manifest is unreadable, only names that the new artifact also uses count as ours.
    ours = listed_files(old) or listed_files(new) or {MANIFEST}
    our_folders = {parent.as_posix() for name in ours for parent in Path(name).parents}

    def rescue(folder: Path) -> None:
        for path in list(folder.iterdir()):
            name = path.relative_to(old).as_posix()
            if name in our_folders and path.is_dir() and not path.is_symlink():
                rescue(path)
            elif name not in ours:
                destination = new / name
                destination.parent.mkdir(parents=True, exist_ok=True)
                while os.path.lexists(destination):
                    destination = destination.with_name(destination.name + ".kept")
                path.rename(destination)

    rescue(old)


def _fresh_sibling(output: Path, role: str) -> Path:
    return output.with_name(f".{output.name}.specc-{role}-{secrets.token_hex(4)}")


def _siblings(output: Path, role: str) -> list[Path]:
    stem = f".{output.name}.specc-{role}"
    return sorted(path for path in output.parent.iterdir() if path.name.rpartition("-")[0] == stem)


@contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Hold a lock that dies with the process. Yields False if it is taken or the disk has no locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        held = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        yield held
    finally:
        os.close(descriptor)


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _cannot_write(output, error) from error


def _cannot_write(output: Path, error: OSError) -> SpeccError:
    way_out = "free some space or choose" if error.errno in _OUT_OF_SPACE else "choose"
    cause = "part of that path is a file" if error.errno == errno.EEXIST else error.strerror
    return SpeccError(f"cannot write {output}: {cause}; {way_out} another output")
