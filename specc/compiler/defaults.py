"""The settings that are left to the models."""

import math
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import tokenizers
import torch
from torch import Tensor

from specc.compiler.settings import PRECISIONS, QUANTIZED, STORED, Settings
from specc.drafters.protocol import Drafter
from specc.drafters.small_model import SmallModel
from specc.frontend.exported import Exported
from specc.frontend.incremental import longest_length, refuse_sequence_ops, refuse_sparse_lengths
from specc.frontend.sources.source import Source
from specc.ir.errors import CompileError
from specc.ir.lazy import identity, sources
from specc.ir.limits import MAX_DRAFTS
from specc.ir.schemes import Prequantized
from specc.ir.weights import dtype_name
from specc.runtime.artifact.tables import MAX_END_IDS
from specc.runtime.options import whole_number

_LONGEST_DEFAULT_CONTEXT, _UNDECLARED_CONTEXT = 32768, 4096
_LEAST_DEFAULT_TREE = 15
_CHARACTERS = string.printable + "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's space
_LEAST_QUANTIZED_DRAFTER = 2_000_000  # parameters; fewer stay in a CPU's caches


@dataclass(frozen=True)
class Choices:
    weights: str
    draft_weights: str
    draft_head: str
    context: int
    end_ids: list[int]
    drafts: int  # in the longest chain
    tree_size: int


def choose(settings: Settings, source: Source, exported: Exported, drafter: Drafter) -> Choices:
    weights = settings.weights or _stored_precision(source.tensors())
    draft_weights = settings.draft_weights or _fastest_precision(source, drafter, settings, weights)
    drafts = draft_count(drafter, settings)
    has_quantized_head = weights == STORED and any(
        each.shape[0] >= vocabulary_of(exported) for each in quantized_matrices(source.tensors())
    )
    copies_head = draft_weights in QUANTIZED and not has_quantized_head
    return Choices(
        weights=weights,
        draft_weights=draft_weights,
        draft_head=settings.draft_head or (draft_weights if copies_head else "shared"),
        context=_context(source, exported, settings),
        end_ids=_end_ids(source, settings, vocabulary_of(exported)),
        drafts=drafts,
        tree_size=settings.max_draft_tokens or min(max(2 * drafts + 1, _LEAST_DEFAULT_TREE), MAX_DRAFTS),
    )


def refuse_unkept_formats(settings: Settings, source: Source, drafter: Drafter) -> None:
    is_quantized = bool(quantized_matrices(source.tensors()))
    if is_quantized and settings.weights in QUANTIZED:
        raise CompileError(
            f"{source.name} is already quantized, and {settings.weights} would round it twice; "
            "leave --weights out, or name the original checkpoint"
        )
    if (settings.device, settings.backend) == ("cuda", "tvm"):
        for name, is_kept in (
            (source.name, is_quantized and not settings.weights),
            (drafter.name, quantized_matrices(drafter.tensors()) and not settings.draft_weights),
        ):
            if is_kept:
                raise CompileError(
                    f"TVM has no GPU kernels for the quantized weights of {name}; use --backend triton"
                )


def quantized_matrices(tensors: Iterable[Tensor]) -> set[Prequantized]:
    return {each for tensor in tensors for each in sources(tensor)}


def vocabulary_of(exported: Exported) -> int:
    return exported.shape_at(exported.results[0], 2)[-1]


def draft_count(drafter: Drafter, settings: Settings) -> int:
    default, most = drafter.draft_counts()
    drafts = settings.max_draft_tokens or min(default, MAX_DRAFTS)
    if most is not None and not 1 <= drafts <= most:
        raise CompileError(f"the drafter proposes at most {most} tokens; lower --max-draft-tokens")
    return drafts


def frequent_ids(source: Source, count: int, vocabulary: int) -> Tensor:
    """BPE numbers its merges from the most frequent on, but SentencePiece puts single characters last."""
    ids = set(range(count))
    if source.text:
        known = tokenizers.Tokenizer.from_str(source.text.tokenizer_json)
        ids.update(each for each in map(known.token_to_id, _CHARACTERS) if each is not None)
    return torch.tensor(sorted(each for each in ids if each < vocabulary))


def _context(source: Source, exported: Exported, settings: Settings) -> int:
    """A context beyond the config's is the user's choice, so long as the graph has positions for it."""
    declared = source.context or exported.longest
    wanted = settings.context or min(declared or _LONGEST_DEFAULT_CONTEXT, _LONGEST_DEFAULT_CONTEXT)
    possible = longest_length(exported, wanted)
    if possible < (settings.context or 4):
        refuse_sequence_ops(exported)  # a scan in chunks is captured for one chunk's length only
        refuse_sparse_lengths(exported, wanted)
        way_out = (
            "give a smaller --context" if possible >= 4 else "re-export it with a wider range of lengths"
        )
        raise CompileError(f"{source.name} has only {possible} positions; {way_out}")
    is_unlimited = not (settings.context or declared) and possible == wanted
    return _UNDECLARED_CONTEXT if is_unlimited else possible


def _end_ids(source: Source, settings: Settings, vocabulary: int) -> list[int]:
    if settings.end_ids is not None:
        return [whole_number("an EOS id", each, 0, vocabulary - 1) for each in settings.end_ids]
    end_ids = [each for each in source.end_ids if 0 <= each < vocabulary]
    if len(end_ids) > MAX_END_IDS:
        raise CompileError(f"{source.name} has over {MAX_END_IDS} EOS ids; choose among them with --end-ids")
    return end_ids


def _distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({identity(each): each for each in tensors if each.is_floating_point()}.values())


def parameter_count(tensors: Iterable[Tensor]) -> int:
    return sum(each.numel() for each in _distinct(tensors))


def _fastest_precision(source: Source, drafter: Drafter, settings: Settings, weights: str) -> str:
    """A language model loses drafts in 4 bits, which pays only beside a 4-bit target."""
    size, stored = parameter_count(drafter.tensors()), _stored_precision(drafter.tensors(), weights)
    if stored == STORED:
        return stored
    if (drafter.name, size) == (source.name, parameter_count(source.tensors())):
        return weights if weights in QUANTIZED else stored  # it may be the target, and share its weights
    if (settings.device, settings.chosen_backend) not in (
        ("cpu", "tvm"),
        ("cuda", "triton"),
    ) or size < _LEAST_QUANTIZED_DRAFTER:
        return stored
    widths = Counter[int]()
    for each in quantized_matrices(source.tensors()) if weights == STORED else ():
        widths[each.scheme.bits] += math.prod(each.shape)
    is_narrow = weights == "int4" or max(widths, key=widths.__getitem__, default=8) <= 4
    return "int8" if isinstance(drafter, SmallModel) and not is_narrow else "int4"


def _stored_precision(tensors: Sequence[Tensor], default: str = "f32") -> str:
    if quantized_matrices(tensors):
        return STORED
    names = {dtype: name for name, dtype in PRECISIONS.items() if dtype not in QUANTIZED}
    elements: Counter[str] = Counter()
    for each in _distinct(tensors):
        elements[names.get(dtype_name(each), "f32")] += each.numel()
    return max(elements, key=elements.__getitem__, default=default)
