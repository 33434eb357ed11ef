"""A block of weights as a dot product takes it: vectors of operands, and each group's scale and offset."""

from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from specc.codegen.tvm.builder import Expr, Function, Pointer, bits_as, like
from specc.codegen.tvm.kernels.dots import Dot
from specc.codegen.tvm.kernels.stored_blocks import E4M3_UNIT, Load, StoredPanel
from specc.codegen.weights.packing import BLOCK, PANEL


class UnpackedBlock(Protocol):
    """Each vector is for the outputs from `lane` on."""

    @property
    def dot(self) -> Dot: ...

    def operand(self, word: int, lane: int) -> Expr:
        """The words that meet that word of activations."""

    def factors(self, group: int, lane: int) -> list[Expr]:
        """The scale, and then the offset if the dot product needs one."""


class Unpacking:
    """Unpacks each vector when it is first asked for."""

    def __init__(self, f: Function, dot: Dot, panel: StoredPanel, block: Expr) -> None:
        self._f, self.dot, self._panel, self._block = f, dot, panel, block
        self._made: dict[tuple[int, int], Expr] = {}

    def operand(self, word: int, lane: int) -> Expr:
        dot = self.dot
        if (word, lane) not in self._made and dot.is_whole:
            codes = self._panel.codes(self._block, word * BLOCK // 4 // dot.words, self._load(lane))
            self._made |= {(word + i, lane): each for i, each in enumerate(dot.operands(self._f, codes))}
        elif (word, lane) not in self._made:  # all the outputs at once, which takes fewer instructions
            levels = bits_as(self._panel.floats(self._block, word, lambda x: x.vector(0, PANEL)), "int32")
            for first in range(0, PANEL, dot.lanes):
                self._made[word, first] = tirx.Shuffle([levels], list(range(first, first + dot.lanes)))
        return self._made[word, lane]

    def factors(self, group: int, lane: int) -> list[Expr]:
        f, dot = self._f, self.dot
        scale, zero, offset = self._panel.factors(self._block, group * BLOCK // dot.groups, self._load(lane))
        if not dot.has_offset:
            return [scale if dot.is_whole else f.let(scale * like(scale, E4M3_UNIT))]
        terms = [] if offset is None else [offset]
        if zero is not None:
            terms.append((like(scale, dot.centre - dot.bias) - zero) * scale)
        elif rest := dot.centre - dot.bias - dot.scheme.constant_zero:
            terms.append(like(scale, rest) * scale)
        return [scale, f.let(sum(terms[1:], terms[0]))]

    def _load(self, lane: int) -> Load:
        return lambda start: start.vector(lane, self.dot.lanes)


@dataclass(frozen=True)
class BlockInScratch:
    """`[vector][32]` words: the operands, and then the factors."""

    dot: Dot
    words: Pointer

    @staticmethod
    def size(dot: Dot) -> int:
        return (dot.words + dot.groups * (1 + dot.has_offset)) * PANEL

    def fill(self, source: UnpackedBlock) -> None:
        lanes = range(0, PANEL, self.dot.lanes)
        for word in range(self.dot.words):
            for lane in lanes:
                self.words.set_vector(word * PANEL + lane, self.dot.for_scratch(source.operand, word, lane))
        for group in range(self.dot.groups):
            for lane in lanes:
                for at, factor in zip(self._factors_at(group), source.factors(group, lane), strict=True):
                    self.words.set_vector(at + lane, bits_as(factor, "int32"))

    def operand(self, word: int, lane: int) -> Expr:
        return self.words.vector(word * PANEL + lane, self.dot.lanes)

    def factors(self, group: int, lane: int) -> list[Expr]:
        stored = (self.words.vector(at + lane, self.dot.lanes) for at in self._factors_at(group))
        return [bits_as(each, "float32") for each in stored]

    def _factors_at(self, group: int) -> list[int]:
        count = 1 + self.dot.has_offset
        return [(self.dot.words + group * count + i) * PANEL for i in range(count)]
