"""manifest.json: what was compiled and how. docs/artifact.md describes each key."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from specc.runtime.artifact.chat_format import ChatFormat
from specc.runtime.version import __version__

MANIFEST = "manifest.json"
WEIGHTS_FILE = "weights.bin"
GRAPH_FILE = "graph.json"
DRAFT_TABLE_FILE, DRAFT_TABLE_VERSION = "draft_table.bin", 1
FORMAT = "specc-artifact"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class TargetInfo:
    name: str
    parameters: int
    vocabulary: int
    layers: int
    note: str | None = None  # what its checkpoint asks for and is not done
    formats: Mapping[str, int] | None = None  # of a quantized checkpoint: parameters in each


@dataclass(frozen=True)
class DrafterInfo:
    name: str
    kind: str
    parameters: int
    max_drafts: int | None  # what it was trained for, if that is a limit
    taps: tuple[int, ...]
    slot_layout: str | None
    warning: str | None = None  # why the checkpoint's own MTP head is not the drafter
    note: str | None = None
    formats: Mapping[str, int] | None = None  # as the target's


@dataclass(frozen=True)
class ChosenOptions:
    """The compile's options, with every default resolved."""

    device: str
    backend: str
    fusion: str
    weights: str
    draft_weights: str
    draft_head: str
    context: int
    max_draft_tokens: int
    max_tree_tokens: int
    max_sequences: int
    max_batch_tokens: int
    draft_window: int | None
    isa: str | None = None
    arch: str | None = None
    kv_cache: str = "float"
    draft_vocabulary: int | None = None


@dataclass(frozen=True)
class PassReport:
    name: str
    matches: int
    preserves_bits: bool


@dataclass(frozen=True)
class MemoryUse:
    """In bytes."""

    weights: int
    workspace: int
    cache_per_token: int
    state_per_sequence: int = 0  # of sliding windows and recurrent layers, however long the text


@dataclass(frozen=True)
class EntryCost:
    launches: int
    weight_bytes: int


@dataclass(frozen=True)
class CheckReport:
    max_logit_error: float
    tokens: int


@dataclass(frozen=True)
class ProbeReport:
    prompts: str
    rounds: int
    acceptance: tuple[float, ...]  # by position
    warning: str | None


@dataclass(frozen=True)
class DraftTableInfo:
    version: int
    tokens: int  # that it was warmed on


@dataclass(frozen=True)
class FileRecord:
    size: int
    xxh3: tuple[str, ...]  # of each chunk


@dataclass(frozen=True, kw_only=True)
class Manifest:
    # These come first so that a truncated manifest is still recognisably ours.
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    specc_version: str = __version__
    target: TargetInfo
    drafter: DrafterInfo
    options: ChosenOptions
    end_ids: tuple[int, ...]
    special_tokens: Mapping[str, Any]
    passes: tuple[PassReport, ...]
    memory: MemoryUse
    entries: Mapping[str, EntryCost]
    chat_format: ChatFormat | None = None  # None without a chat template, and in format 1
    check: CheckReport | None = None
    probe: ProbeReport | None = None
    sampling_defaults: Mapping[str, Any] | None = None  # of generation_config.json; None in older artifacts
    draft_table: DraftTableInfo | None = None
    inputs_key: str | None = None  # a hash of the compile's inputs, by which an unchanged one is skipped
    files: Mapping[str, FileRecord] = field(default_factory=dict)  # `seal` fills it
