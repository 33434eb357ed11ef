"""Server processes on loopback."""

import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def running(command: Sequence[object]) -> Iterator[str]:
    with started(command) as (url, _):
        yield url


@contextmanager
def started(command: Sequence[object], cwd: Path | None = None) -> Iterator[tuple[str, int]]:
    """Adds a host and a port, waits for `/health`, and gives the address and the process id."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words, url = list(map(str, [*command, "--host", "127.0.0.1", "--port", port])), f"http://127.0.0.1:{port}"
    process = subprocess.Popen(words, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while not _is_healthy(url):
            if process.poll() is not None:
                raise SystemExit(f"this did not start: {' '.join(words)}")
            time.sleep(0.5)
        yield url, process.pid
    finally:
        process.terminate()
        process.wait()


def _is_healthy(url: str) -> bool:
    try:
        LOOPBACK.open(f"{url}/health").close()
    except OSError:
        return False
    return True
