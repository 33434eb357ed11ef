"""A drafter's config.json, read with its types checked."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from specc.drafters.layers import ACTIVATIONS, LayerStyle, Sizes
from specc.frontend.sources.messages import one_line, quiet_libraries, refusal, refusing
from specc.frontend.sources.quantized import declared_in

T = TypeVar("T")
_REQUIRED: Any = object()
MAX_TAPS = 256
FULL, SLIDING = LAYER_TYPES = ("full_attention", "sliding_attention")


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
        return self.changed({name: value for name, value in self.get(key, dict).items() if value is not None})

    def changed(self, values: Mapping[str, Any]) -> "Config":
        return Config(self.name, {**self.values, **values})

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
        declared_in(self.values, self.name)
        hidden, heads = self.count("hidden_size"), self.count("num_attention_heads")
        head_size, kv_heads = (
            self.count("head_dim", hidden // heads),
            self.count("num_key_value_heads", heads),
        )
        if heads % kv_heads or head_size % 2:
            raise self.refusal("has numbers of heads, or a head_dim, that do not fit together")
        if (activation := self.get("hidden_act", str, "silu")) not in ACTIVATIONS:
            raise self.unsupported(f"the activation {activation}")
        if self.count("target_hidden_size", hidden) != hidden:
            raise self.unsupported("a target_hidden_size other than its own")
        with torch.device("cpu"):
            rope, sliding = (self._rope(head_size, kind) for kind in LAYER_TYPES)
        interleaved = not self.get("is_neox_style", bool, True)
        style = LayerStyle(activation, interleaved, value_scale=self.get("attention_value_scale", float, 1.0))
        epsilon, bias = self.get("rms_norm_eps", float, 1e-6), self.get("attention_bias", bool, False)
        sizes = Sizes(
            hidden,
            self.count("intermediate_size"),
            heads,
            kv_heads,
            head_size,
            epsilon,
            bias,
            head_norms,
            *rope,
            style,
        )
        if sliding[2] == rope[2]:
            return sizes
        own = replace(sizes, frequencies=sliding[0], rope_gain=sliding[1], rope_settings=sliding[2])
        return replace(sizes, sliding=own)

    def rope_parameters(self, layer_type: str) -> dict[str, Any]:
        """They may be given for each type of layer. A type that the drafter lacks takes the other's."""
        given = self.get("rope_scaling", dict, {}) | self.get("rope_parameters", dict, {})
        nested = [kind for kind in LAYER_TYPES if isinstance(given.get(kind), dict)]
        used = [kind for kind in nested if kind in self.get("layer_types", list, [FULL])] or nested
        return given[layer_type if layer_type in used else used[0]] if used else given

    def _rope(self, head_size: int, layer_type: str) -> tuple[torch.Tensor, float, dict[str, Any]]:
        from transformers import LlamaConfig
        from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

        rope: dict[str, Any] = {"rope_theta": self.get("rope_theta", float, 10000.0)}
        rope |= self.rope_parameters(layer_type)
        kind = rope.setdefault("rope_type", rope.get("type", "default"))
        share = rope.get("partial_rotary_factor", self.get("partial_rotary_factor", float, 1.0))
        if share != 1 and kind != "proportional":  # which gives the other columns a frequency of 0
            raise self.unsupported("partial_rotary_factor")
        if kind not in ("default", "linear", "llama3", "yarn", "proportional"):
            raise self.unsupported(f"{kind} RoPE")
        with (
            refusing(f"the drafter {self.name}", "has bad RoPE settings", "restore its config"),
            quiet_libraries(),
        ):
            positions = self.count("max_position_embeddings", 2048)
            settings: dict[str, Any] = {"rope_parameters": rope, "max_position_embeddings": positions}
            rotary: Any = LlamaRotaryEmbedding(LlamaConfig(head_dim=head_size, **settings))
        return rotary.inv_freq, float(rotary.attention_scaling), settings
