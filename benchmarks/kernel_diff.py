"""Whether two commits generate the same kernels and launches. A refactor should leave them alone.

Each commit compiles a few tiny programs through the public API. Kernels are compared by their instructions
and grids, whatever their names. A commit's listing is kept in build/kernel_diff, so it is compiled only once.
It needs binutils, and nvcc for TVM's CUDA kernels.
"""

import argparse
import difflib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import xxhash

ROOT = Path(__file__).parents[1]
BACKENDS = {
    "cpu": {"isa": "avx2"},
    "triton": {"device": "cuda", "arch": "sm_90"},
    "tvm-cuda": {"device": "cuda", "arch": "sm_90", "backend": "tvm"},
}
_COMPILE = """
import json, os, sys, warnings, specc
from kit import tiny
from random_drafters import drafter_of, small_target
assert specc.__file__.startswith(os.getcwd()), f"{specc.__file__} is not this commit's"
warnings.simplefilter("ignore")
folder, options = sys.argv[1], json.loads(sys.argv[2]) | {"max_draft_tokens": 2}
experts = tiny("Qwen3Moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=32)
weights = "bf16" if options.get("backend") == "tvm" else "int4"
specc.compile(experts, None, f"{folder}/experts", weights=weights, fusion="looped", **options)
for kind in ("small model", "dflash2", "peagle"):
    specc.compile(small_target(), drafter_of(kind), f"{folder}/{kind}", **options)
"""


def _output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def _cpu_functions(library: Path) -> dict[str, str]:
    """A function's text includes the routines that it calls, and the first word of each constant."""
    image = library.read_bytes()
    sections = re.findall(r"\.rodata\S* +(\w+) +(\w+) +\w+ +(\w+)", _output("objdump", "--headers", library))

    def constant(operand: re.Match[str]) -> str:
        address = int(operand[2], 16)
        for size, start, offset in ([int(each, 16) for each in section] for section in sections):
            if start <= address < start + size:
                return image[address - start + offset :][:4].hex() + operand[1]
        return operand[1]

    listing = _output("objdump", "--disassemble", "--no-show-raw-insn", library)
    listing = re.sub(r"-?0x\w+\(%rip\)(.*?) *# (\w+).*", constant, listing)
    # Addresses and padding depend on a function's neighbours.
    listing = re.sub(r"^ +\w+:\t(.*\b(nop|xchg +%ax|int3).*)?|\w+ (?=<)", " ", listing, flags=re.MULTILINE)
    texts = {
        name: body.replace(name, "").split()
        for name, body in re.findall(r"^ <(\S+)>:\n(.*?)(?:\n\n|\Z)", listing, re.MULTILINE | re.DOTALL)
    }

    @functools.cache
    def digest(name: str) -> str:
        words = (digest(word[1:-1]) if word[1:-1] in texts else word for word in texts[name])
        return xxhash.xxh64_hexdigest(" ".join(words).encode())

    return {name: digest(name) for name in texts}


def _gpu_functions(folder: Path) -> dict[str, str]:
    functions = {}
    for cubin in folder.glob("*.cubin"):
        image, headers = cubin.read_bytes(), _output("readelf", "--section-headers", "--wide", cubin)
        for name, offset, size in re.findall(r"\] \.text\.(\w+) +PROGBITS +\w+ (\w+) (\w+)", headers):
            functions[name] = xxhash.xxh64_hexdigest(image[int(offset, 16) :][: int(size, 16)])
    return functions


def _listing(artifact: Path) -> Iterator[str]:
    """A line for each launch, with its op and a hash of its kernel; and for a GPU, the bounds on rows."""
    plan, library = json.loads((artifact / "program.json").read_bytes()), artifact / "kernels.so"
    code = _cpu_functions(library) if library.exists() else _gpu_functions(artifact)
    for extent, bound in plan.get("bounds", {}).items():
        yield f"{artifact.name}: {extent} has at most {json.dumps(bound, sort_keys=True)}"
    for entry, launches in plan["entries"].items():
        for launch in launches:
            op = re.sub(r"(_[0-9a-f]{16}|(_\d+)+)$", "", launch["kernel"])
            facts = [code[launch["kernel"]], *map(launch.get, ("grid", "rows", "skippable"))]
            digest = xxhash.xxh32_hexdigest(json.dumps(facts, sort_keys=True).encode())
            yield f"{artifact.name}: {entry}: {op} {digest}"


def _compiled(tree: Path, backend: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        paths = os.pathsep.join([str(tree), str(tree / "tests")])
        environment = os.environ | {"PYTHONPATH": paths, "SPECC_CACHE": f"{folder}/cache"}
        command = [sys.executable, "-c", _COMPILE, f"{folder}/out", json.dumps(BACKENDS[backend])]
        subprocess.run(command, check=True, cwd=tree, env=environment)
        return [line for artifact in sorted(Path(folder, "out").iterdir()) for line in _listing(artifact)]


def launches(commit: str, backend: str) -> list[str]:
    if commit == ".":
        return _compiled(ROOT, backend)
    tree_id = _output("git", "-C", ROOT, "rev-parse", f"{commit}^{{tree}}").strip()
    version = xxhash.xxh32_hexdigest(Path(__file__).read_bytes())
    kept = ROOT / "build" / "kernel_diff" / f"{tree_id}-{backend}-{version}"
    if not kept.exists():
        with tempfile.TemporaryDirectory() as tree:
            _output("git", "-C", ROOT, "archive", "--output", f"{tree}/all.tar", commit)
            _output("tar", "-xf", f"{tree}/all.tar", "-C", tree)
            lines = _compiled(Path(tree), backend)
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text("\n".join(lines))
    return kept.read_text().splitlines()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", default=".", help="another; by default, the working tree")
    parser.add_argument("--backend", choices=BACKENDS, default="cpu")
    given = parser.parse_args()
    old, new = (launches(each, given.backend) for each in (given.old, given.new))
    changes = list(difflib.unified_diff(old, new, given.old, given.new, n=0, lineterm=""))
    print("\n".join(changes) or f"All {len(new)} launches and bounds are the same.")
    return bool(changes)


if __name__ == "__main__":
    sys.exit(main())
