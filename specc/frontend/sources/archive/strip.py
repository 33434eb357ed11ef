"""Removes the parts of a serialized program that could run code and that compiling does not need."""

import json
from typing import Any

from torch.utils import _pytree as pytree

_KEPT_NODE_METADATA = ("nn_module_stack", "torch_fn")


def strip_program(program: dict[str, Any]) -> None:
    program.pop("guards_code", None)
    module = program["graph_module"]
    module.pop("metadata", None)
    namedtuples = module.pop("treespec_namedtuple_fields", {})
    _strip_node_metadata(module["graph"])

    root = module["module_call_graph"][0]
    module["module_call_graph"] = [root]
    for key in ("in_spec", "out_spec"):
        _protocol, tree = json.loads(root["signature"][key])
        plain = pytree.tree_structure(_plain_containers(tree, namedtuples))
        root["signature"][key] = pytree.treespec_dumps(plain)


def _strip_node_metadata(graph: dict[str, Any]) -> None:
    for node in graph["nodes"]:
        node["metadata"] = {
            key: node["metadata"][key] for key in _KEPT_NODE_METADATA if key in node["metadata"]
        }
        for argument in node["inputs"]:
            if "as_graph" in argument["arg"]:
                _strip_node_metadata(argument["arg"]["as_graph"]["graph"])


def _plain_containers(tree: dict[str, Any], namedtuples: dict[str, Any]) -> object:
    """The same leaves in tuples, lists and dicts. Other container types make torch import their modules."""
    if tree["type"] is None:
        return 0
    children = [_plain_containers(child, namedtuples) for child in tree["children_spec"]]
    if tree["type"] == "builtins.list":
        return children
    keys = _keys(tree["context"], namedtuples)
    if keys is not None and len(set(keys)) == len(children):
        return dict(zip(keys, children, strict=True))
    return tuple(children)


def _keys(context: Any, namedtuples: dict[str, Any]) -> list[str] | None:
    """The field names of a dict, ModelOutput, named tuple or dataclass."""
    if isinstance(context, dict):
        context = context.get("dict_context")
    elif isinstance(context, str) and context in namedtuples:
        context = namedtuples[context]["field_names"]
    elif isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    if not isinstance(context, list):
        return None
    # A dataclass lists its tensor fields, then those that are None.
    keys = context[0] if context and isinstance(context[0], list) else context
    return keys if all(isinstance(key, str) and key.isidentifier() for key in keys) else None
