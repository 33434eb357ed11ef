"""The instruction sets that kernels are tuned for."""

import platform
from dataclasses import dataclass
from typing import Any

_X86, _ARM = "x86_64", "aarch64"
_HERE = platform.machine().lower().replace("amd64", _X86)
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_NEON_DOT = ("asimd", "asimddp")
_LLVM_NAMES = {"asimd": "neon", "asimddp": "dotprod"}


@dataclass(frozen=True)
class Isa:
    name: str
    features: tuple[str, ...]  # as /proc/cpuinfo spells them
    accumulators: int  # 16-float sums that fit in registers beside their operands
    tuned_for: str
    architecture: str = _X86

    @property
    def is_foreign(self) -> bool:
        """Whether it takes a cross compiler, which is then one for Linux."""
        return self.architecture != _HERE

    @property
    def has_neon(self) -> bool:
        return "asimd" in self.features

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or self.architecture != _X86

    @property
    def has_bf16_dot(self) -> bool:
        return "avx512_bf16" in self.features or "bf16" in self.features

    @property
    def has_vnni(self) -> bool:
        return "avx512_vnni" in self.features

    @property
    def register_words(self) -> int:
        return 16 if "avx512f" in self.features else 8 if "avx2" in self.features else 4

    def target(self) -> dict[str, Any]:
        attributes = ["+" + _LLVM_NAMES.get(each, each.replace("_", "")) for each in self.features]
        attributes += ["-prefer-256-bit"] * (self.architecture == _X86)
        triple = {"mtriple": f"{self.architecture}-linux-gnu"} if self.is_foreign else {}
        return {"kind": "llvm", "mcpu": self.tuned_for, "mattr": attributes} | triple


# Best first. ARM's are tuned for no core, since naming one would allow all of its instructions.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512_bf16", (*_AVX512, "avx512_vnni", "avx512_bf16"), 24, "x86-64-v4"),
        Isa("avx512_vnni", (*_AVX512, "avx512_vnni"), 24, "x86-64-v4"),
        Isa("avx512", _AVX512, 24, "x86-64-v4"),
        Isa("avx2", _AVX2, 6, "x86-64-v3"),
        Isa("neon_bf16", (*_NEON_DOT, "i8mm", "bf16"), 6, "generic", _ARM),
        Isa("neon_i8mm", (*_NEON_DOT, "i8mm"), 6, "generic", _ARM),
        Isa("neon_dot", _NEON_DOT, 6, "generic", _ARM),
        Isa("neon", ("asimd",), 6, "generic", _ARM),
        Isa("portable", (), 2, "x86-64" if _HERE == _X86 else "generic", _HERE),
    )
}


def best_isa(cpu_features: frozenset[str]) -> Isa:
    return next(isa for isa in ISAS.values() if cpu_features.issuperset(isa.features))
