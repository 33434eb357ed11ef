"""Says why a model cannot be served."""

from typing import Any

from torch.fx import Node

from specc.frontend.exported import Exported, named_arguments, op_name
from specc.frontend.incremental.cells import MixesPositions, Unsupported
from specc.frontend.incremental.positions import data_nodes
from specc.ir.errors import CompileError

_RECURRENT = (
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
    "mkldnn_rnn_layer",
    "scan",
    "associative_scan",
    "while_loop",
)
_CAUSES = dict.fromkeys(_RECURRENT, "is recurrent") | {
    "_local_scalar_dense": "reads a tensor's values into Python, as a loop over the chosen experts does",
    **dict.fromkeys(("avg_pool2d", "_fft_r2c"), str(MixesPositions())),
}
_ALONG_AN_AXIS = ("cumsum", "cumprod", "cummax", "logcumsumexp", "scatter_add")


def refuse_mixing_ops(exported: Exported) -> None:
    """Such an op is the cause to name, whatever else the layers around it would run into."""
    suspects = [
        node
        for node in exported.graph.nodes
        if op_name(node) in _CAUSES
        or (op_name(node) in _ALONG_AN_AXIS and runs_along_positions(exported, node))
    ]
    data = data_nodes(exported) if suspects else ()
    for node in suspects:
        if node in data:
            raise refusal(exported, node, Unsupported(_CAUSES.get(op_name(node), MixesPositions())))


def runs_along_positions(exported: Exported, node: Node) -> bool:
    axis = named_arguments(node).get("dim") if hasattr(node.target, "_schema") else None
    x: Any = node.args[0] if isinstance(axis, int) else None
    return isinstance(x, Node) and exported.varies(x.meta["val"].shape[axis])


def refusal(exported: Exported, node: Node, cause: Unsupported) -> CompileError:
    return CompileError(
        f"{exported.name} cannot be served: {described(node)} {cause}; "
        "specc takes causal models in which positions are joined only by softmax attention, short "
        "convolutions, gated delta nets or Mamba"
    )


def described(node: Node) -> str:
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]
    return f"the op {op_name(node)}" + (f" in {modules[-1]}" if modules else "")
