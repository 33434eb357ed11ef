"""The sizes of tiles.

Only a matmul's `parts` and attention's tile affect the bits, and neither follows the rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from specc.codegen.plan.architectures import ARCHITECTURES
from specc.codegen.plan.calls import Shape
from specc.ir.attention import KvHeads
from specc.ir.quantization import BITS
from specc.ir.types import ITEM_BYTES, PAGE_SIZE, Type

RUN = 32  # columns for which a matmul keeps one best token, or one sum of squares
_PART_UNIT = 256  # every depth divides it
_MOST_ATTENTION_PARTS = 16  # with 8 key heads, one sequence then has a block for nearly every multiprocessor
_CHUNK_BYTES = 16 << 10
BLOCKS_TO_FILL_A_GPU = 264


def power_of_two(size: int, least: int = 1, most: int = 1 << 30) -> int:
    return min(max(1 << (size - 1).bit_length(), least), most)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def operand_precision(stored: str) -> str:
    """In which tensor cores multiply weights that are stored so."""
    return "bfloat16" if stored in BITS else stored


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
    wgmma: bool = False  # until a GPU has shown that it gives the same bits at every size of tile


_ALL = 1 << 30
_TILES = {
    "float32": (Tile(16, 16, 64, 32, 3), Tile(_ALL, 32, 64, 32, 3, splits=False)),
    "16 bits": (
        Tile(16, 16, 64, 128, 4),
        Tile(64, 64, 64, 128, 3),
        Tile(256, 128, 128, 64, 4, 8),
        Tile(_ALL, 128, 128, 64, 4, 8, splits=False),
    ),
    "quantized": (
        Tile(16, 16, 64, 256, 3),
        Tile(64, 64, 64, 128, 3),
        Tile(256, 128, 128, 64, 4, 8),
        Tile(_ALL, 128, 128, 64, 4, 8, splits=False),
    ),
}


@dataclass(frozen=True)
class Tuning:
    """What `benchmarks/gpu.py` sweeps."""

    tiles: Mapping[str, Sequence[Tile]] = field(default_factory=lambda: _TILES)
    blocks: Mapping[str, int] = field(
        default_factory=lambda: {"float32": 256, "16 bits": 192, "quantized": 256}
    )
    prefetch_bytes: int = 0  # of a matmul's weights, asked for while the kernel before it ends


def _kind(weights: Sequence[Shape]) -> str:
    dtypes = {each.dtype for each in weights}
    return "float32" if "float32" in dtypes else "quantized" if dtypes <= BITS.keys() else "16 bits"


def part_length(weights: Sequence[Shape], tuning: Tuning) -> int:
    """Of the inner dimension. Parts are equal if they can be."""
    units, tiles = blocks(weights[0].width, _PART_UNIT), blocks(weights[0].capacity, 64)
    most = max(min(blocks(tuning.blocks[_kind(weights)], tiles), units // 2, 8), 1)
    parts = next((each for each in range(most, most // 2, -1) if units % each == 0), most)
    return blocks(units, parts) * _PART_UNIT


def matmul_tiles(weights: Sequence[Shape], outputs: int, architecture: str, tuning: Tuning) -> list[Tile]:
    """For ever more rows. Each has its outputs for one matrix, and fits in shared memory."""
    fitted = []
    least_depth = 64 if any(each.dtype in BITS for each in weights) else 32
    for tile in tuning.tiles[_kind(weights)]:
        depth = max(
            min(tile.depth // len(weights), power_of_two(weights[0].width)), least_depth, min(tile.depth, 64)
        )
        breadth = power_of_two(outputs, RUN, max(tile.outputs // power_of_two(len(weights)), 64))
        tile = replace(tile, outputs=breadth, depth=min(depth, power_of_two(weights[0].width, least_depth)))
        if architecture == "sm_90" and not tile.wgmma:
            tile = replace(tile, rows=min(tile.rows, 64))  # with more, `mma` spills its operands there
        while tile.stages > 2 and _shared_bytes(tile, weights) > ARCHITECTURES[architecture]:
            tile = replace(tile, stages=tile.stages - 1)
        fitted.append(tile)
    return fitted


def _shared_bytes(tile: Tile, weights: Sequence[Shape]) -> float:
    weight = sum(ITEM_BYTES.get(each.dtype) or (BITS[each.dtype] + 1) / 8 for each in weights)
    return (
        tile.stages
        * tile.depth
        * (tile.outputs * weight + tile.rows * (4 if _kind(weights) == "float32" else 2))
    )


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
    query_width: int, cache: Type | Shape, pages: int, heads: KvHeads, architecture: str
) -> AttentionTile:
    widest = heads.value_width if heads.values_in_keys else max(heads.key_width, heads.value_width)
    group, shares = query_width // (heads.count * heads.key_width), 1
    if heads.values_in_keys:  # up to 128 query heads then read one wide value, and their sums would spill
        shares = next(each for each in range(blocks(group, 16), group + 1) if group % each == 0)
    group, head_bytes = group // shares, power_of_two(widest, 16) * ITEM_BYTES[cache.dtype]
    chunk = power_of_two(_CHUNK_BYTES // head_bytes, 16, 64)
    # Only `wgmma` leaves the queries out of the registers.
    is_wide = head_bytes > 256 or cache.dtype == "float32"
    lanes = power_of_two(group, 16 if is_wide else 64 if architecture == "sm_90" else 32)
    parts = power_of_two(blocks(pages * PAGE_SIZE, chunk), most=_MOST_ATTENTION_PARTS)
    few = max(BLOCKS_TO_FILL_A_GPU // 2 // (heads.count * shares), 1)
    return AttentionTile(heads, shares, group, lanes, chunk, parts, few)
