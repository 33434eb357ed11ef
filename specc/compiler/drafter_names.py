"""The words that `--draft` takes in place of a model, and the drafters that `auto` knows. No torch."""

import os
from pathlib import Path
from typing import Any

from specc.frontend.sources.layout import CONFIG
from specc.frontend.sources.location import base_name

NGRAM, MTP, AUTO = "ngram", "mtp", "auto"

# By the target's name without its owner. The ids are from the READMEs of DeepSpec, dflash and speculators.
RELEASED = {
    "gemma-4-12B-it": "deepseek-ai/dspark_gemma4_12b_block7",
    "gemma-4-26B-A4B-it": "RedHatAI/gemma-4-26B-A4B-it-speculator.eagle3",
    "gemma-4-31B-it": "RedHatAI/gemma-4-31B-it-speculator.dflash",
    "gpt-oss-20b": "z-lab/gpt-oss-20b-DFlash",
    "gpt-oss-120b": "z-lab/gpt-oss-120b-DFlash",
    "Llama-3.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    "Llama-3.3-70B-Instruct": "RedHatAI/Llama-3.3-70B-Instruct-speculator.eagle3",
    "Muse-Glimmer-30B": "z-lab/Muse-Glimmer-30B-DFlash2",
    "Qwen3-4B": "deepseek-ai/dspark_qwen3_4b_block7",
    "Qwen3-8B": "deepseek-ai/dspark_qwen3_8b_block7",
    "Qwen3-14B": "deepseek-ai/dspark_qwen3_14b_block7",
    "Qwen3-32B": "RedHatAI/Qwen3-32B-speculator.eagle3",
    "Qwen3-30B-A3B": "RedHatAI/Qwen3-30B-A3B-speculator.dflash",
    "Qwen3-30B-A3B-Instruct-2507": "RedHatAI/Qwen3-30B-A3B-Instruct-2507-speculator.dflash",
    "Qwen3-235B-A22B": "RedHatAI/Qwen3-235B-A22B-speculator.eagle3",
    "Qwen3-Coder-Next": "z-lab/Qwen3-Coder-Next-DFlash",
    "Qwen3.5-4B": "z-lab/Qwen3.5-4B-DFlash",
    "Qwen3.5-9B": "z-lab/Qwen3.5-9B-DFlash",
    "Qwen3.5-27B": "z-lab/Qwen3.5-27B-DFlash",
    "Qwen3.5-35B-A3B": "z-lab/Qwen3.5-35B-A3B-DFlash",
    "Qwen3.5-122B-A10B": "z-lab/Qwen3.5-122B-A10B-DFlash",
    "Qwen3.6-27B": "z-lab/Qwen3.6-27B-DFlash",
    "Qwen3.6-35B-A3B": "z-lab/Qwen3.6-35B-A3B-DFlash",
    "Qwen3.8-27B": "z-lab/Qwen3.8-27B-DFlash2",
}


def keyword_of(draft: Any) -> str | None:
    """None if it names a model. A model's folder called `mtp` or `auto` is a model."""
    if not isinstance(draft, str):
        return None
    return draft if draft == NGRAM or (draft in (MTP, AUTO) and not Path(draft, CONFIG).exists()) else None


def released_drafter(target: Any) -> str | None:
    if not isinstance(target, str | os.PathLike):
        return None
    name = base_name(target).lower().removesuffix("-gguf")
    return next((drafter for known, drafter in RELEASED.items() if known.lower() == name), None)


def resolve_auto(target: Any, draft: Any) -> Any:
    """`auto` becomes a released drafter, or else None: the target's own head if it has one."""
    return released_drafter(target) if keyword_of(draft) == AUTO else draft
