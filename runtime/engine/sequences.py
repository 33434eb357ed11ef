"""A running request, and how far it has come."""

from specc.runtime.engine.request import Request
from specc.runtime.speculation.backoff import Backoff
from specc.runtime.speculation.drafts import NO_DRAFTS


class Sequence:
    """It prefills the prompt, and any output from before a pre-emption. Then its newest token is the anchor.

    While it prefills, `cached < prefill_length`. From then on, `cached` is the anchor's position.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.prefill_length = len(request.prompt) + len(request.token_ids)
        self.cached = 0  # positions in the target's cache
        self.absorbed = 0  # and in the drafter's
        self.reserved = 0  # positions that it is known to have room for
        self.drafts = NO_DRAFTS
        # These two belong to the drafting policy.
        self.has_drafter, self.backoff = False, Backoff()

    @property
    def is_decoding(self) -> bool:
        return self.cached >= self.prefill_length

    @property
    def prefill_left(self) -> int:
        return max(self.prefill_length - self.cached, 0)
