"""Says why a model cannot be served."""

from torch.fx import Node

from specc.frontend.exported import Exported, op_name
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
_ACROSS_POSITIONS = ("cumsum", "cumprod", "cummax", "logcumsumexp", "avg_pool2d", "_fft_r2c")


def refuse_sequence_ops(exported: Exported) -> None:
    """Such an op is the cause to name, whatever else the layers around it would run into."""
    suspects = [node for node in exported.graph.nodes if op_name(node) in _RECURRENT + _ACROSS_POSITIONS]
    data = data_nodes(exported) if suspects else ()
    for node in suspects:
        if node in data:
            cause = Unsupported("is recurrent") if op_name(node) in _RECURRENT else MixesPositions()
            raise refusal(exported, node, cause)


def refusal(exported: Exported, node: Node, cause: Unsupported) -> CompileError:
    return CompileError(
        f"{exported.name} cannot be served: {described(node)} {cause}; "
        "specc takes causal models in which positions are joined only by softmax attention, short "
        "convolutions, gated delta nets or Mamba"
    )


def described(node: Node) -> str:
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]
    return f"the op {op_name(node)}" + (f" in {modules[-1]}" if modules else "")
