"""Names the formats of a quantized checkpoint's matrices, for the manifest."""

from collections import Counter
from collections.abc import Iterable

from torch import Tensor
from torch.fx import Graph

from specc.compiler.defaults import quantized_matrices
from specc.compiler.settings import PRECISIONS
from specc.frontend.exported import Exported
from specc.frontend.sources.gguf.blocks import BLOCK_TYPES
from specc.ir.graph import matrices_of, weight_of
from specc.ir.schemes import E2M1, Scheme, is_quantized, scheme_of
from specc.ir.weights import Weight

_FLOATS = {dtype: name for name, dtype in PRECISIONS.items()}


def matrices_in(graph: Graph) -> set[Weight]:
    """Without the tables of positions, which are float32 and only looked up."""
    used = ((weight_of(each), share) for node in graph.nodes for each, share in matrices_of(node).items())
    return {
        each for each, share in used if share or each.dtype != "float32" or quantized_matrices(each.parts)
    }


def parameters_by_format(matrices: Iterable[Weight]) -> dict[str, int]:
    counts = Counter[str]()
    for each in matrices:
        name = _name_of(scheme_of(each.dtype)) if is_quantized(each.dtype) else _FLOATS[each.dtype]
        counts[name] += each.type.capacity * each.type.width
    return dict(sorted(counts.items(), key=lambda each: (-each[1], each[0])))


def widening_note(matrices: set[Weight], exported: Exported | None = None) -> str | None:
    """Of matrices that the model transposes, cuts within a group, or computes with."""
    read = (exported.constants.get(node) for node in exported.live_nodes()) if exported and matrices else ()
    stored = quantized_matrices(each for each in read if isinstance(each, Tensor))
    kept, widened = (
        quantized_matrices(
            part for each in matrices if is_quantized(each.dtype) == wanted for part in each.parts
        )
        for wanted in (True, False)
    )
    if not (count := len(widened | (stored - kept))):
        return None
    return f"{count} of its quantized matrices cannot stay so, and their exact values are stored in f32"


def _name_of(scheme: Scheme) -> str:
    if scheme.table == E2M1:
        return "MXFP4" if scheme.scales[0].kind == "e8m0" else "NVFP4"
    if names := [name for name, each in BLOCK_TYPES.items() if each.scheme == scheme]:
        return " or ".join(names)
    if scheme.is_float:
        return "FP8"
    group = scheme.scales[0].span
    return f"int{scheme.bits}" + (f" in groups of {group}" if group else "")
