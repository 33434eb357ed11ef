"""Fills an artifact's draft table from the target's own answers, and stores it in the artifact."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from specc.runtime.artifact import seal, staged
from specc.runtime.artifact.manifest import DRAFT_TABLE_FILE, DRAFT_TABLE_VERSION, DraftTableInfo
from specc.runtime.artifact.tables import DRAFT_TABLE
from specc.runtime.engine.draft_table import table_contents
from specc.runtime.errors import SpeccError
from specc.runtime.model import Model
from specc.tools.bench import encode_entry
from specc.tools.prompts import PromptEntry

DEFAULT_TOKENS, DEFAULT_MAX_TOKENS, DEFAULT_DRAFTS = 20_000, 128, 3


def warm(
    model: Model,
    prompts: Sequence[PromptEntry],
    tokens: int = DEFAULT_TOKENS,
    progress: Callable[[str, float], None] = lambda label, fraction: None,
    **options: Any,
) -> DraftTableInfo:
    """Answers prompts until it has that many `tokens`, or runs out. `options` are those of `generate`."""
    artifact, done, waiting = model.artifact, 0, list(prompts)
    if DRAFT_TABLE not in artifact.plan.state:
        raise SpeccError(f"{artifact.path} has no draft table; compile it again")
    # A tree of a fixed size, since `auto` grows none in a full batch.
    drafts = min(DEFAULT_DRAFTS, artifact.plan.max_drafts)
    options = {"max_tokens": DEFAULT_MAX_TOKENS, "draft_tokens": drafts, "tree": True} | options
    model.encode([0], **options)  # so that a bad option is not blamed on the first prompt
    while waiting and done < tokens:
        progress("Answering", done / tokens)
        count = min(-(-(tokens - done) // options["max_tokens"]), artifact.plan.max_sequences)
        batch, waiting = [encode_entry(model, each, options) for each in waiting[:count]], waiting[count:]
        done += sum(len(each.token_ids) for each in model.generate(batch, **options))
    before = artifact.metadata.draft_table
    info = DraftTableInfo(DRAFT_TABLE_VERSION, done + (before.tokens if before else 0))
    with staged(artifact.path) as folder:
        for name in artifact.metadata.files.keys() - {DRAFT_TABLE_FILE}:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).hardlink_to(artifact.path / name)
        (folder / DRAFT_TABLE_FILE).write_bytes(table_contents(model._engine.rounds))
        seal(folder, replace(artifact.metadata, draft_table=info))
    return info
