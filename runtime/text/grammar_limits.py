"""Refuses the schemas that could end the process, before llguidance meets them in it.

llguidance recurses on references and multiplies out alternatives, so a schema of 3 KB can exhaust memory. Its
text does not show that cost, so each new grammar is first compiled in a process that may die of it.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from specc.runtime.errors import SpeccError
from specc.runtime.text import grammar_trial

# A pattern's cost comes with the masks, after the trial, and can grow as the square of its length.
MAX_PATTERN_LENGTH = 4096
_REMEMBERED = 128  # grammars
_TOO_COSTLY = (
    f"it takes over {grammar_trial.SECONDS} s or {grammar_trial.MEMORY >> 20} MiB to compile; "
    "ask for fewer choices or properties, and nest fewer of anyOf, allOf and $ref"
)
_CAUSES_OF_DEATH: dict[int, str] = {
    signal.SIGSEGV: "it is too deep; shorten its chains of $ref and its lists of optional properties",
    signal.SIGABRT: _TOO_COSTLY,
    signal.SIGPROF: _TOO_COSTLY,
}


def require_short_patterns(schema: Any) -> None:
    if isinstance(schema, dict):
        keyed = schema.get("patternProperties")
        for pattern in (schema.get("pattern"), *(keyed if isinstance(keyed, dict) else ())):
            if isinstance(pattern, str) and len(pattern) > MAX_PATTERN_LENGTH:
                raise SpeccError(f"a schema's pattern is over {MAX_PATTERN_LENGTH} characters; shorten it")
    if isinstance(schema, dict | list):
        for each in schema.values() if isinstance(schema, dict) else schema:
            require_short_patterns(each)


class GrammarTrials:
    """`error_of` says why a grammar did not compile `count` times, or is empty."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._stop: Callable[[], object] = lambda: None
        self._lock = threading.Lock()
        self.error_of = lru_cache(_REMEMBERED)(self._try)

    def _try(self, lark: str, count: int) -> str:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = self._start()
            process = self._process
            assert process.stdout
            print(json.dumps([lark, count]), file=process.stdin, flush=True)
            if answer := process.stdout.readline():
                return str(json.loads(answer))
            if cause := _CAUSES_OF_DEATH.get(-process.wait()):
                return cause
            raise subprocess.CalledProcessError(process.returncode, process.args)

    def _start(self) -> subprocess.Popen[str]:
        self._stop()
        process = subprocess.Popen(
            [sys.executable, "-P", grammar_trial.__file__],  # as a file, so that it imports none of specc
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            text=True,
            process_group=0,  # Ctrl-C is for the server, whose exit closes the pipe
        )
        self._stop = weakref.finalize(self, _stop, process)
        return process


def _stop(process: subprocess.Popen[str]) -> None:
    with process:
        process.kill()
