"""What every body that asks for generation may hold."""

from abc import abstractmethod
from typing import Any, ClassVar

from pydantic import Field

from specc.runtime.server.jobs import Job, Query
from specc.runtime.server.replies import Reply
from specc.runtime.server.schema import Body, BodyPart


class SamplingKeys(BodyPart):
    """These have the engine's own names."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Any = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop_token_ids: Any = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    draft_tokens: Any = None
    tree: bool | None = None


class Generating(Body, SamplingKeys):
    KEYS: ClassVar[dict[str, str]] = {}  # the protocol's names for options, where they differ
    stream: bool = False

    @abstractmethod
    def query(self) -> Query: ...

    @abstractmethod
    def reply(self, job: Job, name: str) -> Reply: ...

    def options(self, max_tokens: int | None, stop: Any = None) -> dict[str, Any]:
        """With other servers' spellings for "no limit", "only the likeliest token" and "no stop string"."""
        options = {name: getattr(self, name) for name in SamplingKeys.model_fields}
        stops = [stop] if isinstance(stop, str) else stop
        options |= {
            "max_tokens": None if max_tokens == -1 else max_tokens,
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": self.seed and self.seed % 2**64,
            "stop": [each for each in stops if each != ""] if isinstance(stops, list) else stop,
        }
        return options | {"top_p": 1.0, "top_k": 1} if self.top_p == 0 else options
