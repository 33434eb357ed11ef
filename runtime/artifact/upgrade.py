"""Older formats, rewritten in memory as the current one. Nothing else knows that they differ."""

from typing import Any

from specc.runtime.artifact.old_calls import upgrade_calls

Json = dict[str, Any]


def upgrade_format_1(manifest: Json, plan: Json) -> tuple[Json, Json]:
    """Format 1 left some facts to be inferred, from the names of row counts and the widths of buffers."""
    counts, buffers = plan["counts"], plan["buffers"]
    limits = {
        "max_sequences": buffers["sequences"]["capacity"],
        "max_batch_tokens": buffers["rows"]["capacity"],
    }
    entry_width = 2 * buffers["committed"]["width"] + 1
    stated = {
        "executor": "gpu" if "architecture" in plan else "cpu" if "library" in plan else "torch",
        "columns": plan["fields"],
        "drafter": {
            "max_steps": sum(name.startswith("step") for name in counts),
            "drafts_in_blocks": any(name.startswith("block") for name in counts),
            "reads_states": "accepted" in counts,
        },
        "loop": {"rounds": buffers["log"]["width"] // entry_width, "entry_width": entry_width}
        if "log" in buffers
        else None,
    }
    if stated["executor"] == "torch":
        upgrade_calls(plan)
    if stated["executor"] == "gpu":
        stated["entries"] = {
            name: [{"skippable": False} | each for each in launches]
            for name, launches in plan["entries"].items()
        }
    return manifest | {"options": manifest["options"] | limits}, plan | stated
