"""What an artifact's manifest says of its compilation."""

from collections.abc import Sequence

import tokenizers

from specc.codegen.plan.lowered import streamed_bytes
from specc.codegen.weights.file import stored_bytes
from specc.compiler.compilation import Compilation
from specc.compiler.defaults import parameter_count
from specc.compiler.formats import matrices_in, parameters_by_format, widening_note
from specc.compiler.settings import STORED
from specc.frontend.sources.source import TextAssets
from specc.runtime.artifact.chat_format import ChatFormat
from specc.runtime.artifact.manifest import (
    ChosenOptions,
    DrafterInfo,
    EntryCost,
    Manifest,
    MemoryUse,
    PassReport,
    TargetInfo,
)
from specc.runtime.text.chat_template import ChatTemplate
from specc.runtime.text.format_finder import find_format, with_response_template
from specc.runtime.text.tokenizer import Tokenizer


def describe(job: Compilation) -> Manifest:
    """Of a program that has just been lowered."""
    source, drafter, settings, choices = job.source, job.drafter, job.settings, job.choices
    plan, matrices = job.lowered.plan, matrices_in(job.verify_stage)
    kept = matrices if choices.weights == STORED else set()
    draft_kept = matrices_in(job.draft_stage) - matrices if choices.draft_weights == STORED else set()
    return Manifest(
        target=TargetInfo(
            name=source.name,
            parameters=parameter_count(source.tensors()),
            vocabulary=job.signature.vocabulary,
            layers=job.target.layers,
            note="; ".join(filter(None, [source.note, widening_note(kept, job.exported)])) or None,
            formats=parameters_by_format(kept) or None,
        ),
        drafter=DrafterInfo(
            name=drafter.name or drafter.kind,
            kind=drafter.kind,
            parameters=parameter_count(drafter.tensors()),
            max_drafts=drafter.draft_counts()[1],
            taps=tuple(drafter.choose_taps(job.target.layers)),
            slot_layout=drafter.slot_layout,
            warning=drafter.warning,
            note=widening_note(draft_kept),
            formats=parameters_by_format(draft_kept) or None,
        ),
        options=ChosenOptions(
            device=settings.device,
            backend=settings.chosen_backend,
            fusion=settings.fusion,
            weights=choices.weights,
            draft_weights=choices.draft_weights,
            draft_head=choices.draft_head,
            context=choices.context,
            max_draft_tokens=choices.drafts,
            max_tree_tokens=choices.tree_size,
            max_sequences=settings.batch.sequences,
            max_batch_tokens=settings.batch.rows,
            draft_window=settings.draft_window,
            isa=job.tools.isa,
            arch=job.tools.arch,
            kv_cache=job.kv_cache,
            draft_vocabulary=settings.draft_vocabulary,
        ),
        end_ids=tuple(choices.end_ids),
        special_tokens=source.text.special_tokens if source.text else {},
        sampling_defaults=source.sampling_defaults,
        chat_format=_chat_format(source.text, choices.end_ids),
        passes=tuple(PassReport(**each) for each in job.driver.report()),
        check=job.rewrite_check,
        memory=MemoryUse(
            weights=sum(stored_bytes(*each) for each in job.shared.weights.asked),
            workspace=plan.workspace_bytes,
            cache_per_token=plan.page_bytes // plan.page_size,
            state_per_sequence=plan.sequence_bytes,
        ),
        entries={
            name: EntryCost(len(plan.entries[name]), streamed_bytes(graph))
            for name, graph in job.program.entries.items()
        },
        inputs_key=job.inputs_key,
    )


def _chat_format(text: TextAssets | None, end_ids: Sequence[int]) -> ChatFormat | None:
    if not (text and text.chat_template):
        return None
    ends = Tokenizer(tokenizers.Tokenizer.from_str(text.tokenizer_json)).spellings(end_ids)
    found = find_format(ChatTemplate(text.chat_template, text.special_tokens), ends)
    return with_response_template(found, text.response_template)
