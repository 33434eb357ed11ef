"""The architectures that can be read, under the names that GGUF gives them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from specc.frontend.sources.gguf import configs, restoring
from specc.frontend.sources.gguf.configs import Settings
from specc.frontend.sources.gguf.keys import Keys

Join = tuple[Callable[[Tensor, Tensor, Settings], Tensor], str, str]


def _gates_and_ups(join: Callable[[Tensor, Tensor, Settings], Tensor]) -> dict[str, Join]:
    return {
        f"ffn_gate_up_exps.{each}": (join, f"ffn_gate_exps.{each}", f"ffn_up_exps.{each}")
        for each in ("weight", "bias")
    }


_STACKED = _gates_and_ups(restoring.stacked_experts)


@dataclass(frozen=True)
class Family:
    model_type: str
    config: Callable[[Keys], Settings]
    restore: Callable[[str, Tensor, Settings], Tensor] = restoring.unchanged
    joins: Mapping[str, Join] = field(default_factory=_STACKED.copy)  # for a role that the file has in two
    names_of: str | None = None  # an architecture with its usual names, if the `gguf` package lacks this one


ASSISTANT, DFLASH, _ = DRAFTERS = ("gemma4-assistant", "dflash", "eagle3")
FAMILIES = {
    ASSISTANT: Family("gemma4_assistant", configs.gemma4_assistant, names_of="gemma4"),
    "gemma": Family("gemma", configs.dense, restoring.norms_from_one),
    "gemma2": Family("gemma2", configs.gemma2, restoring.norms_from_one),
    "gemma3": Family("gemma3_text", configs.gemma3, restoring.norms_from_one),
    "gemma4": Family("gemma4_text", configs.gemma4),
    "glm4moe": Family("glm4_moe", configs.glm4_moe),
    "gpt-oss": Family(
        "gpt_oss",
        configs.gpt_oss,
        restoring.transposed_experts,
        _gates_and_ups(restoring.interleaved_experts),
    ),
    "granite": Family("granite", configs.granite, restoring.paired_rope),
    "lfm2": Family("lfm2", configs.lfm2),
    "lfm2moe": Family("lfm2_moe", configs.lfm2),
    "llama": Family("llama", configs.llama, restoring.paired_rope),
    "mistral3": Family("ministral3", configs.ministral3, restoring.paired_rope),
    "olmo2": Family("olmo2", configs.dense),
    "olmoe": Family("olmoe", configs.unnormalized_experts),
    "phi3": Family("phi3", configs.phi3),
    "qwen2": Family("qwen2", configs.dense),
    "qwen2moe": Family("qwen2_moe", configs.unnormalized_experts),
    "qwen2vl": Family("qwen2", configs.dense),
    "qwen3": Family("qwen3", configs.dense),
    "qwen3moe": Family("qwen3_moe", configs.qwen3_moe),
    "qwen3next": Family(
        "qwen3_next",
        configs.qwen_hybrid,
        restoring.delta_net,
        _STACKED | {"ssm_in.weight": (restoring.by_key_head, "attn_qkv.weight", "attn_gate.weight")},
    ),
    "qwen3vl": Family("qwen3", configs.dense),
    "qwen3vlmoe": Family("qwen3_moe", configs.qwen3_moe),
    "qwen35": Family("qwen3_5_text", configs.qwen_hybrid, restoring.tiled_delta_net),
    "qwen35moe": Family("qwen3_5_moe_text", configs.qwen_hybrid, restoring.tiled_delta_net),
    "qwen4exp": Family(
        "qwen4_exp_text",
        configs.qwen4,
        restoring.tiled_delta_net,
        _STACKED
        | {"indexer.qk.weight": (restoring.stacked_rows, "indexer.q_proj.weight", "indexer.k_proj.weight")},
        names_of="qwen35moe",
    ),
    "smollm3": Family("smollm3", configs.smollm3, restoring.paired_rope),
}
