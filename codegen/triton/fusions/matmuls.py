"""What the kernels around a matmul can do for it."""

from dataclasses import replace

from torch.fx import Graph, Node

from specc.codegen.triton.fusions.nodes import insert_call, set_argument
from specc.codegen.triton.source import traits_of
from specc.codegen.triton.tiles import RUN, operand_precision
from specc.ir import ops
from specc.ir.formulas import Formula, operand
from specc.ir.graph import arguments, calls, is_call, is_weight, maker_of, matrices_of, type_of
from specc.ir.schemes import is_quantized

NORM, GAIN, TABLES = 4, 5, 6  # further arguments of `linear`


def fold_norms(graph: Graph) -> None:
    """linear(rms_norm(h) * gain) -> linear(h * gain) / rms(h), where a matmul makes `h`.

    That matmul also stores `h * gain` and sums of squares. Skipped in f16, in which `h` may overflow.
    """
    for norm in calls(graph, ops.norm):
        h, group, epsilon, centred, epilogue, extras = arguments(norm)
        readers = list(norm.users)
        if not (
            is_call(h, ops.linear) and group == type_of(h).width and not centred and _is_a_gain(epilogue)
        ):
            continue
        if not all(map(is_weight, extras)) or not all(is_call(each, ops.linear) for each in readers):
            continue
        if _wanted_precisions(norm) - {"float32", "bfloat16"}:
            continue
        for each in extras:
            if each > h:
                h.prepend(each)
        set_argument(h, GAIN, (epilogue, extras))
        types = type_of(h), type_of(h), type_of(h).floats(-(-group // RUN))
        plain, scaled, squares = insert_call(h, ops.linear, h.args, types)
        h.replace_all_uses_with(plain)
        for reader in readers:
            reader.update_arg(0, scaled)
            set_argument(reader, NORM, (squares, epsilon))
        graph.erase_node(norm)
        graph.erase_node(h)


def _is_a_gain(epilogue: Formula) -> bool:
    if epilogue == operand(0):
        return True
    is_product = isinstance(epilogue, tuple) and epilogue[0] == "mul"
    return is_product and any(
        _is_a_gain(a) and not _reads_first(b) for a, b in (epilogue[1:], epilogue[:0:-1])
    )


def _reads_first(formula: Formula) -> bool:
    return formula == operand(0) or (isinstance(formula, tuple) and any(map(_reads_first, formula[1:])))


def narrow_operands(graph: Graph, only_for_codes: bool) -> None:
    """A value that only tensor cores read is stored in their precision, and so needs no converting."""
    for value in graph.nodes:
        if only_for_codes and not all(map(_multiplies_codes, value.users)):
            continue
        is_stored = traits_of(maker_of(value)).may_narrow and not isinstance(value.meta["type"], tuple)
        if is_stored and len(wanted := _wanted_precisions(value)) == 1 and None not in wanted:
            value.meta["type"] = replace(type_of(value), dtype=str(wanted.pop()))


def _multiplies_codes(node: Node) -> bool:
    return any(is_quantized(type_of(each).dtype) for each in matrices_of(node))


def _wanted_precisions(value: Node) -> set[str | None]:
    """What each reader rounds it to. None for one that takes it whole."""
    wanted: set[str | None] = set()
    for reader in value.users:
        if not traits_of(reader).rounds_input or _reads(reader.args[1:], value):
            return {None}
        others = matrices_of(reader) or [arguments(reader)[1]]
        wanted |= {operand_precision(type_of(each).dtype) for each in others}
    return wanted


def _reads(given: object, value: Node) -> bool:
    return given is value or (isinstance(given, tuple | list) and any(_reads(each, value) for each in given))
