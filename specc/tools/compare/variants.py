"""A variant is a program and a draft length. Plain decoding is one too."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from specc.runtime.artifact.manifest import ChosenOptions
from specc.runtime.engine.engine import Engine
from specc.runtime.errors import SpeccError
from specc.runtime.loading import open_rounds, profiler
from specc.runtime.model import Model
from specc.tools.compare.meter import Meter
from specc.tools.compare.programs import Compiled, Recipe


@dataclass(frozen=True, eq=False)
class Loaded:
    recipe: Recipe
    model: Model
    meter: Meter

    @property
    def options(self) -> ChosenOptions:
        return self.model.artifact.metadata.options


@dataclass(frozen=True, eq=False)
class Variant:
    name: str
    program: Loaded
    draft_tokens: int | str
    plain: "Variant | None"  # at its precision and on its back end


def load_variants(programs: Sequence[Compiled], threads: int | None, resources: ExitStack) -> list[Variant]:
    """A name says only what differs among the variants."""
    loaded = [_load(each, threads, resources) for each in programs]
    axes = [key for key in ("weights", "backend") if len({getattr(each.options, key) for each in loaded}) > 1]
    drafters = {each.recipe.drafter: each.model.artifact.metadata.drafter.name for each in loaded}
    if len(set(drafters.values())) < len(drafters):
        drafters = {given: f"{name} #{number}" for number, (given, name) in enumerate(drafters.items(), 1)}
    plains, variants = dict[tuple[str, ...], Variant](), list[Variant]()
    for compiled, each in zip(programs, loaded, strict=True):
        shared, recipe = tuple(getattr(each.options, key) for key in axes), each.recipe
        plain = plains.setdefault(shared, Variant(", ".join(["plain", *shared]), each, 0, None))
        parts = [*[drafters[recipe.drafter]] * (len(drafters) > 1), recipe.settings.fusion, *shared]
        parts += [f"without {recipe.without}"] * bool(recipe.without)
        # At a length that varies it would not loop.
        lengths = [x for x in compiled.lengths if x != "auto" or recipe.settings.fusion != "looped"]
        variants += [Variant(", ".join([*parts, f"{x} drafts"]), each, x, plain) for x in lengths]
    if not variants:
        raise SpeccError("looped rounds need a fixed length; give a number in --draft-tokens")
    return [*plains.values(), *variants]


def _load(compiled: Compiled, threads: int | None, resources: ExitStack) -> Loaded:
    artifact = compiled.artifact
    rounds = open_rounds(artifact.path, artifact.plan, threads)
    engine = Engine(meter := Meter(rounds), profiler(artifact, threads, rounds))
    return Loaded(compiled.recipe, resources.enter_context(Model(artifact, engine)), meter)
