"""Several programs over one file of weights, so that they can be loaded together and take turns."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from specc.codegen.plan.lowered import Lowered
from specc.codegen.weights.file import WeightFile
from specc.drafters.formats.config import Config
from specc.drafters.formats.recognise import reader_for, skeleton
from specc.drafters.protocol import Drafter
from specc.frontend.sources.stand_ins import with_stand_ins
from specc.ir.program import Program
from specc.runtime.artifact import WEIGHTS_FILE
from specc.runtime.artifact.plan import AnyPlan


def random_drafter(name: str, values: Mapping[str, Any]) -> Drafter:
    config = Config(name, values)
    return with_stand_ins(skeleton(reader_for(config), config, stored=()))


def write_programs(
    programs: Mapping[str, Program], lower: Callable[[Program, Path, WeightFile], Lowered], folder: Path
) -> dict[str, AnyPlan]:
    """Each goes in a folder of its name."""
    weights, plans = WeightFile(), {}
    for name, program in programs.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        plans[name] = lower(program, folder / name, weights).plan
    weights.write(folder, lambda done: None)
    for name in plans:
        (folder / name / WEIGHTS_FILE).unlink(missing_ok=True)
        os.link(folder / WEIGHTS_FILE, folder / name / WEIGHTS_FILE)
    return plans
