"""The state that the pipeline's phases share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from torch.fx import Graph

from specc.codegen.plan.lowered import Lowered
from specc.codegen.weights.file import WeightFile
from specc.compiler.backends import Toolchain
from specc.compiler.defaults import Choices
from specc.compiler.settings import Settings
from specc.drafters.protocol import Drafter
from specc.drafters.stage import TargetView
from specc.frontend.exported import Exported
from specc.frontend.incremental import Site
from specc.frontend.sources.source import Source
from specc.ir.program import Program
from specc.ir.signature import Signature
from specc.ir.weights import WeightTable
from specc.passes.driver import Driver, Observer
from specc.passes.pipelines import Pipeline
from specc.runtime.artifact.manifest import CheckReport, Manifest
from specc.runtime.artifact.plan import DrafterTraits

T = TypeVar("T")


@dataclass(frozen=True)
class IncrementalTarget:
    """Not yet fused, since which of its hidden states must survive depends on the drafter."""

    graph: Graph
    site: Site
    driver: Driver
    layers: int
    # What its drafters have needed so far, for the next program to reuse.
    draft_weights: WeightTable
    captures: dict[object, Any] = field(default_factory=dict)


@dataclass
class SharedWork:
    """Compilations of one target may share this: they then capture it once, and write one weight file."""

    weights: WeightFile = field(default_factory=WeightFile)
    _results: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._results:
            self._results[key] = make()
        return self._results[key]


@dataclass(repr=False, eq=False)
class Compilation:
    model: Any
    draft: Any
    settings: Settings
    folder: Path = Path()  # of the artifact
    shared: SharedWork = field(default_factory=SharedWork)
    observed: bool = False  # whether the host can read the drafter's logits
    inputs_key: str | None = None
    threads: int | None = None  # not a setting, since it does not change the artifact
    progress: Callable[[float], None] = lambda fraction: None  # within a phase

    # In the order in which the phases fill them.
    tools: Toolchain = field(init=False)
    passes: Pipeline = field(init=False)
    observers: list[Observer] = field(init=False)
    source: Source = field(init=False)
    drafter: Drafter = field(init=False)
    exported: Exported = field(init=False)
    choices: Choices = field(init=False)
    target: IncrementalTarget = field(init=False)
    signature: Signature = field(init=False)
    driver: Driver = field(init=False)
    view: TargetView = field(init=False)
    verify_stage: Graph = field(init=False)
    accept_stage: Graph = field(init=False)
    draft_stage: Graph = field(init=False)
    drafter_traits: DrafterTraits = field(init=False)
    program: Program = field(init=False)
    rewrite_check: CheckReport | None = field(init=False, default=None)
    kv_cache: str = field(init=False)
    lowered: Lowered = field(init=False)
    manifest: Manifest = field(init=False)
