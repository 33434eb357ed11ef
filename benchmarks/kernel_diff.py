"""Whether two commits generate the same kernels and launches. A refactor should leave them alone.

Each commit compiles a few tiny programs through the public API. Kernels are compared by their instructions,
whatever their names. It needs objdump, and nvcc for TVM's CUDA kernels.
"""

import argparse
import difflib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import xxhash

ROOT = Path(__file__).parents[1]
BACKENDS = {
    "cpu": {"isa": "avx2"},
    "triton": {"device": "cuda", "arch": "sm_90"},
    "tvm-cuda": {"device": "cuda", "arch": "sm_90", "backend": "tvm"},
}
_COMPILE = """
import json, sys, warnings, specc
from kit import tiny
from random_drafters import drafter_of, small_target
warnings.simplefilter("ignore")
folder, options = sys.argv[1], json.loads(sys.argv[2]) | {"max_draft_tokens": 2}
experts = tiny("Qwen3Moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=32)
weights = "bf16" if options.get("backend") == "tvm" else "int4"
specc.compile(experts, None, f"{folder}/experts", weights=weights, fusion="looped", **options)
for kind in ("small model", "dflash2", "dspark", "peagle"):
    specc.compile(small_target(), drafter_of(kind), f"{folder}/{kind}", **options)
"""


def _output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def _cpu_functions(library: Path) -> dict[str, str]:
    """A function's text includes that of the routines that it calls."""
    listing = _output("objdump", "--disassemble", "--no-addresses", "--no-show-raw-insn", library)
    texts = {
        name: re.sub(r"0x\w+\(%rip\).*|.*\b(nop|xchg +%ax|int3).*", "", body.replace(name, "")).split()
        for name, body in re.findall(r"^<(\S+)>:\n(.*?)(?:\n\n|\Z)", listing, re.MULTILINE | re.DOTALL)
    }
    return {name: str([texts.get(word.strip("<>"), word) for word in words]) for name, words in texts.items()}


def _gpu_functions(folder: Path) -> dict[str, str]:
    import triton

    tool = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "nvdisasm"
    listing = "".join(_output(tool, "--print-code", each) for each in folder.glob("*.cubin"))
    sections = re.findall(r"^\.text\.(\w+):(.*?)(?=^//-{5}|\Z)", listing, re.MULTILINE | re.DOTALL)
    return {name: str(re.findall(r"\*/\s+([^`;]*)", body)) for name, body in sections}


def launches(commit: str, backend: str) -> list[str]:
    """A line for each launch: its program, its entry point, its op and a hash of its kernel."""
    with tempfile.TemporaryDirectory() as temporary:
        tree = ROOT if commit == "." else Path(temporary, "tree")
        if commit != ".":
            tree.mkdir()
            _output("git", "-C", ROOT, "archive", "--output", tree / "all.tar", commit)
            _output("tar", "-xf", tree / "all.tar", "-C", tree)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tree), str(tree / "tests")])}
        command = [sys.executable, "-c", _COMPILE, f"{temporary}/out", json.dumps(BACKENDS[backend])]
        subprocess.run(command, check=True, cwd=tree, env=environment)
        lines = []
        for folder in sorted(Path(temporary, "out").iterdir()):
            code = _cpu_functions(folder / "kernels.so") if backend == "cpu" else _gpu_functions(folder)
            for entry, listed in json.loads((folder / "program.json").read_bytes())["entries"].items():
                for name in (each["kernel"] for each in listed):
                    op, digest = (
                        re.sub(r"(_[0-9a-f]{16}|(_\d+)+)$", "", name),
                        xxhash.xxh32_hexdigest(code[name].encode()),
                    )
                    lines.append(f"{folder.name}: {entry}: {op} {digest}")
        return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", default=".", help="another; by default, the working tree")
    parser.add_argument("--backend", choices=BACKENDS, default="cpu")
    given = parser.parse_args()
    old, new = (launches(each, given.backend) for each in (given.old, given.new))
    changes = list(difflib.unified_diff(old, new, given.old, given.new, n=0, lineterm=""))
    print("\n".join(changes) or f"All {len(new)} launches have the same kernels.")
    return bool(changes)


if __name__ == "__main__":
    sys.exit(main())
