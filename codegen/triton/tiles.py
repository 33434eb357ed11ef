"""The sizes of tiles.

Only a matmul's `parts` and attention's tile affect the bits, and neither follows the rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from specc.codegen.plan.architectures import ARCHITECTURES
from specc.codegen.plan.calls import Shape
from specc.codegen.weights.fragments import BLOCK, SLAB, group_size
from specc.ir.attention import Attention, KvHeads
from specc.ir.schemes import is_quantized, scheme_of
from specc.ir.types import ITEM_BYTES, PAGE_SIZE, Type

RUN = 32  # columns for which a matmul keeps one best token, or one sum of squares
_MOST_ATTENTION_PARTS = 16  # with 8 key heads, one sequence then has a block for nearly every multiprocessor
_CHUNK_BYTES = 16 << 10
BLOCKS_TO_FILL_A_GPU = 264


def power_of_two(size: int, least: int = 1, most: int = 1 << 30) -> int:
    return min(max(1 << (size - 1).bit_length(), least), most)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def operand_precision(stored: str) -> str:
    """In which tensor cores multiply weights that are stored so."""
    return "bfloat16" if is_quantized(stored) else stored


@dataclass(frozen=True)
class Tile:
    """Of a matmul, in a round of up to `most_rows`. `outputs` is over all the matrices of a gate."""

    most_rows: int
    rows: int
    outputs: int
    depth: int
    stages: int
    warps: int = 4
    splits: bool = True  # whether each part has a block of its own
    one_loop: bool = True  # for all the matrices of a gate
    wgmma: bool = False  # until a GPU has shown that it gives the same bits at every size of tile


@dataclass(frozen=True)
class Matmuls:
    """For one kind of weights."""

    tiles: Sequence[Tile]
    blocks: int  # that a matrix is split to have
    part_unit: int = 256  # every depth divides it
    equal_parts: bool = True  # if they can be, at the price of fewer
    weights_left: bool = True  # as the operand of `mma` and `wgmma`


@dataclass(frozen=True)
class Tuning:
    """Choices that are only for speed. `--tuning` names two sets, and `benchmarks/gpu.py` sweeps others."""

    matmuls: Mapping[str, Matmuls]
    fuses: bool = False  # whether every one of the fusions runs
    overlaps: bool = False  # whether a kernel lets the next start as soon as it has started itself
    wgmma_attention: bool = False
    prefetch_bytes: int = 0  # of a matmul's weights, asked for while the kernel before it ends


_ALL = 1 << 30
_PREFILL = Tile(_ALL, 128, 128, 64, 4, 8, splits=False)
_OTHERS = {
    "float32": Matmuls((Tile(16, 16, 64, 32, 3), Tile(_ALL, 32, 64, 32, 3, splits=False)), 256),
    "quantized": Matmuls(
        (
            Tile(8, 8, 64, 256, 3),
            Tile(16, 16, 64, 256, 3),
            Tile(256, 32, 64, 128, 3),
            Tile(_ALL, 64, 128, 64, 4, 8, splits=False, one_loop=False),
        ),
        256,
    ),
}
# Up to 256 rows, 16-bit matmuls have the tiles, parts and loops that ran on an H100 at commit 5b3c179.
_AS_TIMED = Tile(16, 16, 64, 128, 3, one_loop=False), Tile(256, 32, 64, 128, 3, one_loop=False), _PREFILL
_LARGER = Tile(16, 16, 64, 128, 4), Tile(64, 64, 64, 128, 3), Tile(256, 128, 128, 64, 4, 8), _PREFILL
CONSERVATIVE = Tuning(
    _OTHERS | {"16 bits": Matmuls(_AS_TIMED, 256, 128, equal_parts=False, weights_left=False)}
)
AGGRESSIVE = Tuning(
    _OTHERS | {"16 bits": Matmuls(_LARGER, 192)}, fuses=True, overlaps=True, wgmma_attention=True
)
TUNINGS = {"conservative": CONSERVATIVE, "aggressive": AGGRESSIVE}
DEFAULT_TUNING = "conservative"  # until the other has been timed


def matmuls_for(weights: Sequence[Shape], tuning: Tuning) -> Matmuls:
    dtypes = {each.dtype for each in weights}
    if any(map(is_quantized, dtypes)):
        return tuning.matmuls["quantized"]
    return tuning.matmuls["float32" if "float32" in dtypes else "16 bits"]


def part_length(weights: Sequence[Shape], tuning: Tuning) -> int:
    """Of the inner dimension."""
    choices, width = matmuls_for(weights, tuning), weights[0].width
    units, tiles = blocks(width, choices.part_unit), blocks(weights[0].capacity, 64)
    parts = max(min(blocks(choices.blocks, tiles), width // 512, 8), 1)
    if choices.equal_parts:
        parts = next((each for each in range(parts, parts // 2, -1) if units % each == 0), parts)
    return blocks(units, parts) * choices.part_unit


def matmul_tiles(
    x: Shape, weights: Sequence[Shape], outputs: int, architecture: str, tuning: Tuning
) -> list[Tile]:
    """For ever more rows. Each has its outputs for one matrix, and fits in shared memory."""
    schemes, fitted = [scheme_of(x.dtype) for x in weights if is_quantized(x.dtype)], []
    for tile in matmuls_for(weights, tuning).tiles:
        together = weights if tile.one_loop else weights[:1]
        depth = max(tile.depth // power_of_two(len(together)), min(tile.depth, 64))
        depth = max(min(depth, power_of_two(weights[0].width)), BLOCK if schemes else 32)
        # A warp has a slab of its own, or two would widen the same codes.
        breadth = tile.warps * SLAB if schemes else max(tile.outputs // power_of_two(len(weights)), 64)
        tile = replace(tile, outputs=power_of_two(outputs, RUN, breadth), depth=depth)
        if any(each.offsets or group_size(each) < 32 for each in schemes):
            tile = replace(tile, rows=min(tile.rows, 32))  # or the sums of a block's groups would spill
        if not tile.wgmma:
            tile = replace(tile, rows=min(tile.rows, 64))  # with more, `mma` spills its operands
        while tile.stages > 2 and _shared_bytes(tile, x, together) > ARCHITECTURES[architecture]:
            tile = replace(tile, stages=tile.stages - 1)
        fitted.append(tile)
    return fitted


def _shared_bytes(tile: Tile, x: Shape, weights: Sequence[Shape]) -> float:
    weight = sum(ITEM_BYTES.get(each.dtype) or scheme_of(each.dtype).bits_a_weight / 8 for each in weights)
    return tile.stages * tile.depth * (tile.outputs * weight + tile.rows * ITEM_BYTES[x.dtype])


@dataclass(frozen=True)
class AttentionTile:
    heads: KvHeads
    shares: int  # blocks among which a key head's query heads are divided
    group: int  # query heads in a share
    lanes: int  # a query head of a row each
    chunk: int  # positions at a time
    parts: int
    few: int  # the most tiles whose parts get blocks of their own

    @property
    def rows(self) -> int:
        return self.lanes // self.group

    @property
    def groups(self) -> int:
        return self.heads.count * self.shares

    @property
    def columns(self) -> int:
        """For a key, or for the part of it that is not its value."""
        return power_of_two(self.heads.key_width - self.heads.value_width * self.heads.values_in_keys, 16)

    @property
    def value_columns(self) -> int:
        return power_of_two(self.heads.value_width, 16)


def attention_tile(
    query_width: int, cache: Type | Shape, pages: int, spec: Attention, architecture: str, tuning: Tuning
) -> AttentionTile:
    heads = spec.heads
    widest = heads.value_width if heads.values_in_keys else max(heads.key_width, heads.value_width)
    group, shares = query_width // (heads.count * heads.key_width), 1
    if heads.values_in_keys:  # up to 128 query heads then read one wide value, and their sums would spill
        shares = next(each for each in range(blocks(group, 16), group + 1) if group % each == 0)
    group, head_bytes = group // shares, power_of_two(widest, 16) * ITEM_BYTES[cache.dtype]
    # A bias for each score takes registers of its own.
    chunk = power_of_two(_CHUNK_BYTES // head_bytes // (2 if spec.alibi or spec.relative else 1), 16, 64)
    # Only `wgmma` leaves the queries out of the registers.
    is_wide = head_bytes > 256 or cache.dtype == "float32"
    lanes = power_of_two(
        group, 16 if is_wide else 64 if architecture == "sm_90" and tuning.wgmma_attention else 32
    )
    parts = power_of_two(blocks(pages * PAGE_SIZE, chunk), most=_MOST_ATTENTION_PARTS)
    few = max(BLOCKS_TO_FILL_A_GPU // 2 // (heads.count * shares), 1)
    return AttentionTile(heads, shares, group, lanes, chunk, parts, few)
