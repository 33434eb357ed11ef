"""Drafts by copying from earlier in the prompt and the output."""

from dataclasses import replace

from specc.drafters.protocol import Drafter
from specc.drafters.stage import Stage


class Ngram(Drafter):
    is_learned = False

    @classmethod
    def for_failed_head(cls, cause: Exception) -> "Ngram":
        drafter = cls()
        drafter.warning = f"drafting with ngram, since the MTP head cannot be used: {cause}"
        return drafter

    def propose(self, stage: Stage, drafts: int) -> None:
        stage.traits = replace(stage.traits, is_lookup=True)
        for _ in range(drafts):
            rows = stage.step()
            stage.draft_tokens(rows, *stage.match_history(rows))
