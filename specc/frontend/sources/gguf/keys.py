"""The keys that describe a file's architecture. Any that is never read is refused."""

import math
from contextlib import AbstractContextManager
from typing import Any

from specc.frontend.sources.gguf.container import Container
from specc.frontend.sources.messages import one_line, refusal, refusing, some_of
from specc.runtime.errors import SpeccError

USE_ORIGINAL = "name the checkpoint that it was converted from"
MAX_BLOCKS = 512
ARCHITECTURE = "general.architecture"
_REQUIRED: Any = object()
_NOT_ARITHMETIC = ("general.", "tokenizer.", "split.", "quantize.", "training.")


class Keys:
    """Names are those after the architecture's: `block_count` for `llama.block_count`."""

    def __init__(self, file: Container, name: str) -> None:
        self.file, self.name, self.asked = file, name, set[str]()
        self.architecture = str(file.metadata.get(ARCHITECTURE))

    def __getitem__(self, key: str) -> Any:
        """By its whole name, as transformers asks for it."""
        if key not in self.file.metadata:
            raise refusal(self.name, f"lacks the key {one_line(key)}", "convert the model again")
        self.asked.add(key)
        value = self.file.metadata[key]
        if not key.startswith(_NOT_ARITHMETIC) and not all(map(_is_sound, _listed(value))):
            raise self.unsupported(key)
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self.file.metadata else default

    def __call__(self, name: str, default: Any = _REQUIRED) -> Any:
        key = f"{self.architecture}.{name}"
        return self[key] if default is _REQUIRED else self.get(key, default)

    def given(self, **names: str) -> dict[str, Any]:
        """Those that the file has, under the arguments' names."""
        return {ours: value for ours, name in names.items() if (value := self(name, None)) is not None}

    def expect(self, name: str, *values: Any) -> None:
        if self(name, values[0]) not in values:
            raise self.unsupported(f"{self.architecture}.{name}")

    def ignore(self, *names: str) -> None:
        self.asked |= {f"{self.architecture}.{name}" for name in names}

    @property
    def blocks(self) -> int:
        """The layers, and any MTP blocks after them."""
        self.expect("block_count", *range(1, MAX_BLOCKS + 1))
        return int(self("block_count"))

    def per_block(self, name: str, default: Any = _REQUIRED) -> list[Any]:
        values = self(name, default)
        if isinstance(values, list) and len(values) != self.blocks:
            raise self.unsupported(f"{self.architecture}.{name}")
        return values if isinstance(values, list) else [values] * self.blocks

    def has_tensor(self, ending: str) -> bool:
        return any(f".{name}".endswith(f".{ending}") for name in self.file.tensors)

    def unsupported(self, key: str) -> SpeccError:
        value = one_line(self.file.metadata[key], 60)
        return refusal(self.name, f"has {one_line(key)} = {value}, which is not supported", USE_ORIGINAL)

    def refuse_unread(self) -> None:
        """Publishers add notes under names of their own, and those are text."""
        if unread := [
            key
            for key, value in self.file.metadata.items()
            if key not in self.asked
            and not key.startswith(_NOT_ARITHMETIC)
            and (key.startswith(f"{self.architecture}.") or not isinstance(value, str))
        ]:
            raise refusal(self.name, f"sets {some_of(unread)}, which specc does not apply", USE_ORIGINAL)


def understanding(name: str) -> AbstractContextManager[None]:
    """For code that trusts the keys' types, and that they agree with each other."""
    return refusing(name, "has keys and tensors that do not make a model", USE_ORIGINAL)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_sound(value: Any) -> bool:
    return isinstance(value, str) or 0 <= value < math.inf
