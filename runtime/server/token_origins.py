"""What speculation did for an answer: where each token came from, and how each round went."""

from collections import deque
from typing import Any

from specc.runtime.artifact.tables import Origin
from specc.runtime.engine.generation import Generation
from specc.runtime.speculation.drafts import COPIED, FORCED, RECYCLED


class TokenOrigins:
    """Make it before the request is submitted. The tokens' texts join to the answer, markers and all."""

    def __init__(self, generation: Generation, has_draft_model: bool) -> None:
        self._generation, self._has_draft_model, self._origins = generation, has_draft_model, list[int]()
        generation.request.origins = self._origins
        self._held, self._listed = deque[str](), 0  # characters
        self._tokens = self._rounds = 0
        self._in_rounds = 1  # the first token comes from prefill

    def take(self, text: str, tokens: int, is_last: bool) -> dict[str, Any]:
        """What is new, given the answer's next text and its tokens so far. A token waits for its text."""
        request, spans = self._generation.request, self._generation.spans
        self._held += text
        listed = []
        for place in range(self._tokens, tokens):
            # With no tokenizer there are no spans, and the text is the ids with commas between.
            own = (
                spans[place].stop - self._listed
                if spans
                else len(f"{request.token_ids[place]}") + (place > 0)
            )
            if own > len(self._held) and not is_last:
                break
            count = len(self._held) if is_last and place == tokens - 1 else min(own, len(self._held))
            piece = "".join(self._held.popleft() for _ in range(count))
            listed.append({"id": request.token_ids[place], "text": piece, "origin": self._name(place)})
            self._tokens, self._listed = place + 1, self._listed + len(piece)
        rounds = []
        while self._in_rounds < tokens and self._rounds < len(request.verifications):
            each = request.verifications[self._rounds]
            accepted = min(each.accepted, tokens - self._in_rounds)
            rounds.append({"drafted": len(each.drafted), "accepted": accepted})
            self._rounds, self._in_rounds = self._rounds + 1, self._in_rounds + each.accepted + 1
        return {"tokens": listed, "rounds": rounds}

    def _name(self, place: int) -> str:
        if not (origin := self._origins[place]):
            return "target"
        if origin & FORCED:
            return "grammar"
        if origin & RECYCLED and not origin & Origin.FIRST.value:
            return "table"
        is_copied = origin & COPIED and not origin & Origin.FIRST.value
        return "drafter" if self._has_draft_model and not is_copied else "lookup"
