"""Stores the KV caches as integer codes, which a CPU multiplies twice as fast as floats."""

from dataclasses import replace

from specc.ir import ops
from specc.ir.attention import Attention, KvHeads
from specc.ir.errors import CompileError
from specc.ir.graph import arguments, type_of, verify
from specc.ir.program import Program
from specc.ir.types import paged


def quantize_caches(program: Program, bits: int, is_required: bool) -> set[str]:
    """In place. Returns the names of the caches that it changed.

    Unless it `is_required`, a cache in float32 stays, and so does one whose keys hold its values.
    """
    changed = set()
    for graph in program.entries.values():
        for node in graph.nodes:
            if node.target not in (ops.write_cache, ops.attention, ops.move_entries):
                continue
            cache = arguments(node)[1 if node.target is ops.attention else 0]
            place, described = next(x for x in enumerate(node.args) if isinstance(x[1], Attention | KvHeads))
            heads = described.heads if isinstance(described, Attention) else described
            if heads.values_in_keys and is_required:
                raise CompileError("a latent KV cache cannot be stored in integers; leave --kv-cache out")
            if heads.values_in_keys or (type_of(cache).dtype == "float32" and not is_required):
                continue
            heads = replace(heads, bits=bits)
            node.update_arg(
                place, replace(described, heads=heads) if isinstance(described, Attention) else heads
            )
            if cache.op == "placeholder":
                changed.add(cache.target)
            for each in (cache,) if node.target is ops.attention else (cache, node):
                each.meta["type"] = replace(paged(heads.slot_width, "int32"), extent=type_of(cache).extent)
        verify(graph)
    return changed
