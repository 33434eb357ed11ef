"""The settings that are left to the models."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from specc.compiler.settings import PRECISIONS, QUANTIZED, Settings
from specc.drafters.protocol import Drafter
from specc.drafters.small_model import SmallModel
from specc.frontend.exported import Exported
from specc.frontend.incremental import longest_length, refuse_sequence_ops, refuse_sparse_lengths
from specc.frontend.sources.source import Source
from specc.ir.errors import CompileError
from specc.ir.lazy import identity
from specc.ir.limits import MAX_DRAFTS
from specc.ir.weights import dtype_name
from specc.runtime.artifact.tables import MAX_END_IDS
from specc.runtime.options import whole_number

_LONGEST_DEFAULT_CONTEXT, _UNDECLARED_CONTEXT = 32768, 4096
_LEAST_DEFAULT_TREE = 15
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
    return Choices(
        weights=weights,
        draft_weights=draft_weights,
        draft_head=settings.draft_head or (draft_weights if draft_weights in QUANTIZED else "shared"),
        context=_context(source, exported, settings),
        end_ids=_end_ids(source, settings, vocabulary_of(exported)),
        drafts=drafts,
        tree_size=settings.max_draft_tokens or min(max(2 * drafts + 1, _LEAST_DEFAULT_TREE), MAX_DRAFTS),
    )


def vocabulary_of(exported: Exported) -> int:
    return exported.shape_at(exported.results[0], 2)[-1]


def draft_count(drafter: Drafter, settings: Settings) -> int:
    default, most = drafter.draft_counts()
    drafts = settings.max_draft_tokens or min(default, MAX_DRAFTS)
    if most is not None and not 1 <= drafts <= most:
        raise CompileError(f"the drafter proposes at most {most} tokens; lower --max-draft-tokens")
    return drafts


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
    if (drafter.name, size) == (source.name, parameter_count(source.tensors())):
        return weights if weights in QUANTIZED else stored  # it may be the target, and share its weights
    if (settings.device, settings.chosen_backend) not in (
        ("cpu", "tvm"),
        ("cuda", "triton"),
    ) or size < _LEAST_QUANTIZED_DRAFTER:
        return stored
    return "int8" if isinstance(drafter, SmallModel) and weights != "int4" else "int4"


def _stored_precision(tensors: Iterable[Tensor], default: str = "f32") -> str:
    names = {dtype: name for name, dtype in PRECISIONS.items() if dtype not in QUANTIZED}
    elements: Counter[str] = Counter()
    for each in _distinct(tensors):
        elements[names.get(dtype_name(each), "f32")] += each.numel()
    return max(elements, key=elements.__getitem__, default=default)
