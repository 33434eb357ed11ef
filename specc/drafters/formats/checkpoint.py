"""What the formats share: typed settings, layer sizes, and tensors that must fit exactly."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from specc.drafters.layers import Sizes
from specc.drafters.protocol import Drafter
from specc.sources import read_tensors
from specc.sources.messages import quiet_libraries, refusal, refusing
from specc.sources.pretrained import check_tensors_fit
from specc.sources.quantized import refuse_quantized_config, refuse_quantized_tensors

T = TypeVar("T")
_REQUIRED: Any = object()
MAX_LAYERS = 256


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

    def numbers(self, key: str, default: list[int] = _REQUIRED) -> list[int]:
        values = self.get(key, list, default)
        if not values or any(type(each) is not int for each in values):
            raise self.refusal(f"has a {key} that is not a list of whole numbers")
        return values

    def refusal(self, cause: str) -> Exception:
        return refusal(f"the config of the drafter {self.name}", cause, "restore its published config.json")

    def unsupported(self, what: str) -> Exception:
        return refusal(
            f"the drafter {self.name}", f"uses {what}, which is not supported", "choose another drafter"
        )

    def sizes(self) -> Sizes:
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
        frequencies, gain = self._rope(head_size)
        epsilon, bias = self.get("rms_norm_eps", float, 1e-6), self.get("attention_bias", bool, False)
        return Sizes(
            hidden,
            self.count("intermediate_size"),
            heads,
            kv_heads,
            head_size,
            epsilon,
            bias,
            frequencies,
            gain,
        )

    def _rope(self, head_size: int) -> tuple[torch.Tensor, float]:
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
            settings: dict[str, Any] = {"head_dim": head_size, "rope_parameters": rope}
            positions = self.count("max_position_embeddings", 2048)
            rotary: Any = LlamaRotaryEmbedding(LlamaConfig(max_position_embeddings=positions, **settings))
        return rotary.inv_freq, float(rotary.attention_scaling)


def filled(build: Callable[[], Drafter], folder: Path, name: str) -> Drafter:
    """The drafter that `build` makes, holding the checkpoint's tensors and no others."""
    with torch.device("meta"):
        drafter = build()
    tensors, wanted = read_tensors(folder), drafter.state_dict()
    refuse_quantized_tensors(tensors, name)
    shared = [key for key in wanted if key in tensors]
    check_tensors_fit(
        f"the drafter {name}",
        missing=wanted.keys() - tensors.keys(),
        unused=tensors.keys() - wanted.keys(),
        misshapen=[
            (key, tensors[key].shape, wanted[key].shape)
            for key in shared
            if tensors[key].shape != wanted[key].shape
        ],
        way_out="it may be a variant that is not supported, or its config may be another model's",
    )
    drafter.load_state_dict(tensors, assign=True)
    return drafter.eval()
