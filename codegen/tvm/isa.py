"""The instruction sets that kernels are tuned for."""

import platform
from dataclasses import dataclass
from typing import Any

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")


@dataclass(frozen=True)
class Isa:
    name: str
    features: tuple[str, ...]  # as /proc/cpuinfo spells them
    accumulators: int  # 16-float sums that fit in registers beside their operands
    tuned_for: str

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not _is_x86()

    @property
    def has_bf16_dot(self) -> bool:
        return "avx512_bf16" in self.features

    @property
    def has_vnni(self) -> bool:
        return "avx512_vnni" in self.features

    @property
    def register_words(self) -> int:
        return 16 if "avx512f" in self.features else 8 if "avx2" in self.features else 4

    def target(self) -> dict[str, Any]:
        if not _is_x86():
            return {"kind": "llvm"}
        attributes = ["+" + feature.replace("_", "") for feature in self.features]
        return {"kind": "llvm", "mcpu": self.tuned_for, "mattr": [*attributes, "-prefer-256-bit"]}


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


# Best first.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512_bf16", (*_AVX512, "avx512_vnni", "avx512_bf16"), 24, "x86-64-v4"),
        Isa("avx512_vnni", (*_AVX512, "avx512_vnni"), 24, "x86-64-v4"),
        Isa("avx512", _AVX512, 24, "x86-64-v4"),
        Isa("avx2", _AVX2, 6, "x86-64-v3"),
        Isa("portable", (), 2, "x86-64"),
    )
}


def best_isa(cpu_features: frozenset[str]) -> Isa:
    return next(isa for isa in ISAS.values() if cpu_features.issuperset(isa.features))
