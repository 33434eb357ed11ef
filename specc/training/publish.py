"""The drafter's files: weights and config, a model card, the run's figures and their plot."""

import importlib.util
import json
import re
import shlex
from pathlib import Path
from typing import Any

from safetensors.torch import save

from specc.training.designs import Design
from specc.training.folder import RunFolder

_NAMES = {"dflash": "DFlash", "dspark": "DSpark", "peagle": "P-EAGLE", "eagle3": "EAGLE-3"}


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def publish(folder: RunFolder, design: Design, summary: dict[str, Any]) -> None:
    folder.write("model.safetensors", lambda path: path.write_bytes(save(design.tensors, {"format": "pt"})))
    folder.write_text("config.json", json.dumps(design.config, indent=2, sort_keys=True) + "\n")
    folder.write_text("training.json", json.dumps(summary) + "\n")
    folder.write_text("README.md", _card(design, summary))
    if can_plot():
        folder.write("training.png", lambda path: _plot(summary["history"], path))


def _card(design: Design, summary: dict[str, Any]) -> str:
    last, config, corpus = summary["history"][-1], design.config, summary["corpus"]
    kind, layers = config["speculators_model_type"], config["transformer_layer_config"]
    target, shares = _plain(summary["target"]), last["acceptance"]
    start = f"adapted from `{_plain(summary['init'])}`" if summary["init"] else "trained from scratch"
    plot = "\n![Loss and acceptance over the run](training.png)\n" * can_plot()
    return f"""---
library_name: speculators
base_model: {json.dumps(target)}
tags: [speculative-decoding, {kind}, specc]
---

# {_NAMES[kind]} drafter for `{target}`

A drafter for speculative decoding, {start} by `specc train`. It changes how fast its
target decodes, never what it writes. With another target or chat template, fewer of its drafts are accepted.

```sh
specc compile {shlex.quote(target)} --draft THIS_FOLDER
```

| | |
|---|---|
| Format | speculators |
| Trained parameters | {summary["parameters"]:,} |
| Layers | {layers["num_hidden_layers"]} |
| Tokens that it can draft | {config["draft_vocab_size"]:,} of {layers["vocab_size"]:,} |
| Data | {corpus["samples"]:,} prompts, with {corpus["answer_tokens"]:,} tokens of answers |
| Steps | {last["step"]:,}, over {last["anchors"]:,} anchors |
| Training time | {last["seconds"] / 60:.1f} minutes on {summary["hardware"]} |

## Acceptance

Greedy decoding of {corpus["held_out"]} held-out prompts takes {last["rounds"]:,} rounds, and commits
**{last["tokens_per_round"]:.2f} tokens a round**.

| Draft | {" | ".join(str(k + 1) for k in range(len(shares)))} |
|---|{"---|" * len(shares)}
| Accepted | {" | ".join(f"{share:.0%}" for share in shares)} |

`training.json` has the options and the course of the run.
{plot}"""


def _plain(name: str) -> str:
    """A folder's name may hold anything, and must stay text inside backticks."""
    return re.sub(r"[^\w ./+@=,()-]", "_", name)


def _plot(history: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    loss, length, positions = figure.subplots(1, 3)
    steps = [each["step"] for each in history]
    for axes, key, title in (
        (loss, "loss", "Training loss"),
        (length, "tokens_per_round", "Held-out tokens a round"),
    ):
        axes.plot(steps, [each[key] for each in history], marker="o")
        axes.set(xlabel="Step", title=title)
    shares = history[-1]["acceptance"]
    positions.bar(range(1, len(shares) + 1), shares)
    positions.set(xlabel="Draft", title="Held-out acceptance", ylim=(0, 1))
    figure.savefig(path, dpi=90)
