"""A drafter's config.json, read with its types checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from specc.drafters.layers import Sizes
from specc.frontend.sources.messages import one_line, quiet_libraries, refusal, refusing
from specc.frontend.sources.quantized import refuse_quantized_config

T = TypeVar("T")
_REQUIRED: Any = object()
MAX_TAPS = 256


@dataclass(frozen=True)
class Config:
    name: str
    values: Mapping[str, Any]

    def get(self, key: str, kind: type[T], default: T = _REQUIRED) -> T:
        """Null counts as absent."""
        value = self.values.get(key)
        if value is None and default is not _REQUIRED:
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            raise self.refusal(
                f"has no {key}" if value is None else f"has a {key} that is not of type {kind.__name__}"
            )
        return value

    def count(self, key: str, default: int = _REQUIRED, least: int = 1, most: int = 2**31 - 1) -> int:
        if not least <= (value := self.get(key, int, default)) <= most:
            raise self.refusal(f"has a {key} of {value}, outside {least} to {most}")
        return value

    def flag(self, key: str) -> bool:
        return self.get(key, bool, False)

    def numbers(self, key: str) -> list[int] | None:
        return None if self.values.get(key) is None else self.required_numbers(key)

    def required_numbers(self, key: str) -> list[int]:
        values = self.get(key, list)
        if not 0 < len(values) <= MAX_TAPS or any(type(each) is not int for each in values):
            raise self.refusal(f"has a {key} that is not a list of 1 to {MAX_TAPS} whole numbers")
        return values

    def part(self, key: str) -> "Config":
        """A nested object, or the first in a list of them. Empty if there is none."""
        value = self.values.get(key)
        value = value[0] if isinstance(value, list) and value else value
        return Config(self.name, value if isinstance(value, dict) else {})

    def overlaid(self, key: str) -> "Config":
        """With a nested object's settings over the outer ones."""
        inner = {name: value for name, value in self.get(key, dict).items() if value is not None}
        return Config(self.name, {**self.values, **inner})

    @property
    def architecture(self) -> str:
        listed = self.values.get("architectures")
        return one_line(listed[0]) if isinstance(listed, list) and listed else ""

    def refusal(self, cause: str) -> Exception:
        return refusal(f"the config of the drafter {self.name}", cause, "restore its published config.json")

    def unsupported(self, what: str) -> Exception:
        return refusal(
            f"the drafter {self.name}",
            f"uses {one_line(what)}, which is not supported",
            "choose another drafter",
        )

    def sizes(self, head_norms: bool) -> Sizes:
        """These are the drafter's own, and often differ from the target's."""
        refuse_quantized_config(dict(self.values), self.name)
        hidden, heads = self.count("hidden_size"), self.count("num_attention_heads")
        head_size, kv_heads = (
            self.count("head_dim", hidden // heads),
            self.count("num_key_value_heads", heads),
        )
        if heads % kv_heads or head_size % 2:
            raise self.refusal("has numbers of heads, or a head_dim, that do not fit together")
        if (activation := self.get("hidden_act", str, "silu")) != "silu":
            raise self.unsupported(f"the activation {activation}")
        if self.count("target_hidden_size", hidden) != hidden:
            raise self.unsupported("a target_hidden_size other than its own")
        with torch.device("cpu"):
            rope = self._rope(head_size)
        epsilon, bias = self.get("rms_norm_eps", float, 1e-6), self.get("attention_bias", bool, False)
        return Sizes(
            hidden,
            self.count("intermediate_size"),
            heads,
            kv_heads,
            head_size,
            epsilon,
            bias,
            head_norms,
            *rope,
        )

    def _rope(self, head_size: int) -> tuple[torch.Tensor, float, dict[str, Any]]:
        from transformers import LlamaConfig
        from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

        rope: dict[str, Any] = {"rope_theta": self.get("rope_theta", float, 10000.0)}
        rope |= self.get("rope_scaling", dict, {}) | self.get("rope_parameters", dict, {})
        kind = rope.setdefault("rope_type", rope.get("type", "default"))
        if rope.get("partial_rotary_factor", self.get("partial_rotary_factor", float, 1.0)) != 1:
            raise self.unsupported("partial_rotary_factor")
        if kind not in ("default", "linear", "llama3", "yarn"):
            raise self.unsupported(f"{kind} RoPE")
        with (
            refusing(f"the drafter {self.name}", "has bad RoPE settings", "restore its config"),
            quiet_libraries(),
        ):
            positions = self.count("max_position_embeddings", 2048)
            settings: dict[str, Any] = {"rope_parameters": rope, "max_position_embeddings": positions}
            rotary: Any = LlamaRotaryEmbedding(LlamaConfig(head_dim=head_size, **settings))
        return rotary.inv_freq, float(rotary.attention_scaling), settings
