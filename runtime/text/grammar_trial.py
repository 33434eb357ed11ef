"""A program that compiles grammars with little stack, memory and time, and dies of one that needs more.

Each line in is JSON: a grammar, and how many times to compile it. Each line out is the error, if any.
"""

import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

SECONDS, MEMORY = 2, 512 << 20
_STACK = 1 << 20  # half of the least that glibc gives a thread by default


def _error_of(lark: str, count: int) -> str:
    from llguidance import LLMatcher

    for _ in range(count):
        is_error, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
        if is_error:
            return messages[0]
    return ""


def _main() -> None:
    for kind, most in ((resource.RLIMIT_DATA, MEMORY), (resource.RLIMIT_CORE, 0)):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
    threading.stack_size(_STACK)
    with ThreadPoolExecutor(1) as pool:
        for line in sys.stdin:
            signal.setitimer(signal.ITIMER_PROF, SECONDS)  # of CPU time, so a busy machine refuses no more
            print(json.dumps(pool.submit(_error_of, *json.loads(line)).result()), flush=True)


if __name__ == "__main__":
    _main()
