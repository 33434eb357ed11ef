"""Programs at real models' sizes. They compile without a GPU, and get random weights on one."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from gpu_formats import FORMATS, SPREAD, quantize_layers, random_rows
from programs import random_drafter

from specc.codegen.plan.layout import PANEL, round_up
from specc.codegen.plan.lowered import streamed_bytes
from specc.codegen.triton.lower import lower
from specc.codegen.triton.tiles import CONSERVATIVE, Tuning
from specc.codegen.weights import fragments
from specc.codegen.weights.file import WeightFile, encoded
from specc.compiler.compilation import SharedWork
from specc.compiler.pipeline import build_program
from specc.compiler.settings import PRECISIONS, Settings
from specc.drafters.formats.mtp_head import stand_in_head
from specc.frontend.sources.load import load_source
from specc.frontend.sources.source import Source
from specc.frontend.sources.stand_ins import stand_in
from specc.ir.limits import BatchLimits
from specc.ir.schemes import is_quantized, scheme_of
from specc.ir.types import Type
from specc.runtime.artifact.plan import PLAN_FILE, plan_from_json
from specc.runtime.artifact.records import to_json
from specc.runtime.engine.rounds import Rounds
from specc.runtime.executors.gpu.executor import GpuExecutor

_CHUNK_ROWS = 8192
_TABLES_FILE = "tables.pt"


@dataclass(frozen=True)
class Sizes:
    target: dict[str, Any]
    drafter: dict[str, Any] | None  # DFlash, or else an MTP head
    batch: BatchLimits
    cached: int  # positions before a timed round
    block: int  # rows of a round
    model_type: str = "qwen3"


QWEN3_8B = Sizes(
    {
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    {"num_hidden_layers": 5, "dflash_config": {"mask_token_id": 0, "target_layer_ids": [1, 9, 17, 25, 33]}},
    BatchLimits(128, 2048),
    cached=256,
    block=16,
)
QWEN38_27B = Sizes(
    {
        "vocab_size": 248320,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
    },
    None,
    BatchLimits(32, 2048),
    cached=256,
    block=4,
    model_type="qwen3_5_text",
)


@dataclass(frozen=True)
class Recipe:
    weights: str = "bf16"  # a precision, or one of `FORMATS`
    draft_weights: str = "int4"
    fusion: str = "fused"
    tuning: Tuning = CONSERVATIVE


def compile_all(sizes: Sizes, recipes: Mapping[str, Recipe], architecture: str, folder: Path) -> None:
    """Each goes in a folder of its name, unless it is there already."""
    if not (missing := {name: x for name, x in recipes.items() if not (folder / name / PLAN_FILE).exists()}):
        return
    config = transformers.AutoConfig.for_model(sizes.model_type, **sizes.target)
    made: dict[str | None, tuple[Source, SharedWork]] = {}
    for name, recipe in missing.items():
        if (published := None if recipe.weights in PRECISIONS else recipe.weights) not in made:
            model = stand_in(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)
            if published:
                quantize_layers(model, FORMATS[published])
            made[published] = load_source(model), SharedWork()
        source, shared = made[published]
        drafter = (
            random_drafter("DFlash", sizes.target | sizes.drafter) if sizes.drafter else stand_in_head(source)
        )
        settings = Settings(
            device="cuda",
            weights=None if published else recipe.weights,
            draft_weights=recipe.draft_weights,
            fusion=recipe.fusion,
            context=4 * sizes.batch.rows,
            max_draft_tokens=sizes.block - 1,
            max_sequences=sizes.batch.sequences,
            max_batch_tokens=sizes.batch.rows,
        )
        program = build_program(source, drafter, settings, shared)
        (folder / name).mkdir(parents=True, exist_ok=True)
        plan = vars(
            lower(program, architecture, folder / name, file := WeightFile(), recipe.tuning).plan
        ).copy()
        plan["weight_bytes"] = {entry: streamed_bytes(graph) for entry, graph in program.entries.items()}
        # Gains, angles and decays keep their values, since random ones could overflow.
        tables = {
            key: at
            for key, at in file.offsets.items()
            if key[0].dtype == "float32" or key[0].type.capacity == 1
        }
        kept = {at: encoded(x.exact(), x.type, is_tiled) for (x, is_tiled), at in tables.items()}
        torch.save(kept, folder / name / _TABLES_FILE)
        plan["matrices"] = [(at, asdict(x.type)) for (x, _), at in file.offsets.items() if at not in kept]
        (folder / name / PLAN_FILE).write_text(to_json(plan | {"weights_end": file.size}))


def _random_bytes(type_: Type, rows: int, generator: torch.Generator) -> torch.Tensor:
    if is_quantized(type_.dtype):
        drawn = random_rows(scheme_of(type_.dtype), round_up(rows, PANEL), type_.width, generator)
        return fragments.packed(drawn).flatten()
    values = torch.randn(rows, type_.width, generator=generator, device=generator.device)
    return encoded(SPREAD * values, type_, is_tiled=False)


class _RandomWeights(GpuExecutor):
    def __init__(self, folder: Path, plan: dict[str, Any], pages: int, device: str) -> None:
        self._weights = torch.empty(plan["weights_end"] + 4096, dtype=torch.uint8, device=device)
        generator = torch.Generator(device).manual_seed(0)
        for at, stored in torch.load(folder / _TABLES_FILE).items():
            self._weights[at : at + len(stored)] = stored
        for at, fields in plan["matrices"]:
            type_ = Type(**fields)
            for start in range(0, type_.capacity, _CHUNK_ROWS):
                stored = _random_bytes(type_, min(type_.capacity - start, _CHUNK_ROWS), generator)
                self._weights[at : (at := at + len(stored))] = stored
        self._weights[0].item()  # torch's stream is not ours
        super().__init__(folder, plan_from_json(plan), pages)

    def close(self) -> None:
        super().close()
        del self._weights
        torch.cuda.empty_cache()

    def _weight_bytes(self, folder: Path) -> int:
        return 0

    def _upload_weights(self, folder: Path, address: int) -> None:
        self._spaces["weights"] = self._weights.data_ptr()


def load(folder: Path, pages: int, device: str) -> tuple[Rounds, dict[str, int]]:
    """Also returns the bytes of weights that each entry point reads."""
    plan = json.loads((folder / PLAN_FILE).read_bytes())
    executor = _RandomWeights(folder, plan, pages, device)
    return Rounds(plan_from_json(plan), executor.memory, executor), plan["weight_bytes"]
