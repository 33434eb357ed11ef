"""The drafter that a run starts from: a new one sized by its target, or a released one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specc.drafters.dflash import BlockConfig, DFlash
from specc.drafters.dspark import DSpark, DSparkHeads
from specc.drafters.eagle3 import Eagle, Eagle3, default_taps
from specc.drafters.formats import speculators
from specc.drafters.formats.config import Config
from specc.drafters.formats.recognise import skeleton
from specc.drafters.formats.speculators_writer import can_express, config_of, tensors_of, vocabulary_maps
from specc.drafters.layers import Sight, Sizes
from specc.drafters.peagle import PEagle
from specc.drafters.protocol import FILL_IN, NEXT_TOKEN
from specc.drafters.reading import read_released
from specc.drafters.tables import Tables
from specc.runtime.errors import SpeccError
from specc.training import copying
from specc.training.corpus import Sample
from specc.training.options import KINDS, TrainingOptions
from specc.training.teacher import HEAD_KEYS, Teacher

Trainable = DFlash | Eagle3
_DEFAULT_BLOCK, _DEFAULT_WINDOW, _BLOCK_TAPS = 7, 1024, 5
_HEAD_SIZE = 64
_FIRST_GAIN = 0.3  # under a tied head, an untrained drafter is sure that every token repeats
_PROMPT_WEIGHT = 0.1  # answers copy from their prompts


@dataclass(frozen=True)
class Design:
    """A drafter as the speculators format holds it."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]

    def drafter(self) -> Trainable:
        """Read back as the compiler will read it, so that what is trained is what is written."""
        drafter = skeleton(speculators.read, Config("being trained", self.config), self.tensors)
        assert isinstance(drafter, Trainable)
        copies = {
            name: each.to("cpu", torch.float32 if each.is_floating_point() else None, copy=True)
            for name, each in self.tensors.items()
            if name != "t2d"
        }
        drafter.load_state_dict(copies, assign=True)
        return drafter


def released(teacher: Teacher, options: TrainingOptions) -> Trainable:
    drafter, name = read_released(options.init), teacher.source.name
    if not isinstance(drafter, Trainable) or drafter.kind not in KINDS:
        raise SpeccError(
            f"{options.init} is not a drafter of a kind that trains; give one of {', '.join(KINDS)}"
        )
    if options.kind not in (None, drafter.kind):
        raise SpeccError(f"{options.init} is {drafter.kind}, not {options.kind}; leave --kind out")
    if not can_express(drafter):
        raise SpeccError(
            f"{options.init} has layers that the speculators format cannot describe; leave --init out"
        )
    drafter.fit_target(teacher.source)
    theirs = drafter.sizes.hidden, drafter.tables.vocabulary, drafter.target_layers or teacher.layers
    if theirs != (ours := (teacher.hidden, teacher.vocabulary, teacher.layers)):
        raise SpeccError(
            f"{options.init} is for a target whose width, vocabulary and layers are {theirs}, but those of "
            f"{name} are {ours}; start from a drafter for its base model, or leave --init out"
        )
    _check_taps(drafter.choose_taps(teacher.layers), teacher, "leave --init out")
    return drafter


def check_shape(teacher: Teacher, options: TrainingOptions) -> None:
    if options.taps is not None:
        _check_taps(options.taps, teacher, "correct --taps")
    if options.start == "copying" and not starts_copying(teacher, options):
        raise SpeccError(
            f"only a peagle of {copying.LEAST_LAYERS} layers or more, for a target at least "
            f"{copying.LEAST_HIDDEN} wide, can start out copying; leave --start out"
        )
    if (options.vocabulary or 0) > teacher.vocabulary:
        raise SpeccError(f"{teacher.source.name} has only {teacher.vocabulary} tokens; lower --vocabulary")


def starts_copying(teacher: Teacher, options: TrainingOptions) -> bool:
    fits = teacher.hidden >= copying.LEAST_HIDDEN and _layers(teacher, options) >= copying.LEAST_LAYERS
    return fits and options.kind == "peagle" and not options.init and options.start != "random"


def taps_of(teacher: Teacher, options: TrainingOptions) -> Sequence[int]:
    """Of a new drafter."""
    last, is_eagle = teacher.layers - 1, options.kind in ("eagle3", "peagle")
    spread = default_taps(teacher.layers) if is_eagle else np.linspace(min(2, last), last, _BLOCK_TAPS)
    return options.taps or sorted({min(max(round(each), 0), last) for each in spread})


def design_of(drafter: Trainable, teacher: Teacher) -> Design:
    verifier = {"name_or_path": teacher.source.name, "architectures": teacher.architectures}
    config = config_of(drafter, drafter.choose_taps(teacher.layers), verifier)
    return Design(config, tensors_of(drafter, teacher.embedding, teacher.head))


def fresh(teacher: Teacher, samples: Sequence[Sample], options: TrainingOptions) -> Trainable:
    counts, vocabulary = token_counts(samples, teacher.vocabulary), teacher.vocabulary
    ranked = torch.from_numpy(np.argsort(-counts, kind="stable"))
    kept = options.vocabulary or min(max(vocabulary // 4, 4096), 32768, vocabulary)
    ids, is_reduced = ranked[:kept].sort().values, kept < vocabulary
    tables = Tables(vocabulary, kept, has_head=is_reduced, has_offsets=is_reduced)
    with torch.device("meta"):
        drafter = _outline(teacher, options, tables, mask_token=int(ranked[-1]))
    generator = torch.Generator().manual_seed(options.seed)
    head = teacher.head[ids.to(teacher.device)].float()
    given = {
        "embed_tokens.weight": teacher.embedding,
        "lm_head.weight": head - head.mean(0),  # the same distributions, from smaller logits
        "norm.weight": torch.full([teacher.hidden], _FIRST_GAIN),
    }
    given |= vocabulary_maps(ids, vocabulary)
    if isinstance(drafter, DSpark):
        given["markov_head.markov_w1.weight"] = _main_components(teacher.embedding, ids, drafter.heads.rank)
    tensors = {
        name: given[name].cpu() if name in given else _first_values(name, each.shape, generator)
        for name, each in drafter.state_dict().items()
    }
    if starts_copying(teacher, options):
        copying.wire(tensors, teacher.embedding, teacher.head, torch.from_numpy(counts), int(ranked[-1]))
    drafter.load_state_dict(tensors, assign=True)
    return drafter


def _outline(teacher: Teacher, options: TrainingOptions, tables: Tables, mask_token: int) -> Trainable:
    """Every layer slides and is causal: text longer than any in training then looks no different, and a
    shorter block drafts a prefix of the whole one."""
    kind, drafts, sizes = options.kind, options.block or _DEFAULT_BLOCK, _sizes(teacher, options)
    is_eagle = kind in ("eagle3", "peagle")
    sights = [Sight(options.window or _DEFAULT_WINDOW, causal=True, anchored=not is_eagle)] * _layers(
        teacher, options
    )
    taps = taps_of(teacher, options)
    if is_eagle:
        eagle = Eagle(taps, sights, drafts, fc_norm=True, feeds_back_normed=True)
        return Eagle3(sizes, tables, eagle) if kind == "eagle3" else PEagle(sizes, tables, eagle, mask_token)
    if kind == "dflash":
        return DFlash(sizes, tables, BlockConfig(drafts + 1, FILL_IN, mask_token, taps, sights))
    rank = options.markov_rank or min(max(teacher.hidden // 128 * 16, 16), 256)
    block = BlockConfig(drafts, NEXT_TOKEN, mask_token, taps, sights)
    return DSpark(
        sizes, tables, block, DSparkHeads(rank, "vanilla", has_confidence=True, confidence_sees_token=True)
    )


def _layers(teacher: Teacher, options: TrainingOptions) -> int:
    return options.layers or (1 if options.kind == "eagle3" else min(max(teacher.layers // 10, 1), 5))


def _sizes(teacher: Teacher, options: TrainingOptions) -> Sizes:
    values: dict[str, Any] = dict(teacher.attention_heads)
    if not values["num_attention_heads"]:  # it has no attention
        heads = max(teacher.hidden // _HEAD_SIZE, 1)
        values = dict(zip(HEAD_KEYS, (heads, heads, _HEAD_SIZE), strict=True))
    values |= {
        "hidden_size": teacher.hidden,
        "intermediate_size": options.width or 2 * teacher.hidden,
        "rope_theta": 100_000.0,
        "max_position_embeddings": teacher.context,
    }
    if starts_copying(teacher, options):
        groups = max(teacher.hidden // (copying.GROUP * copying.HEAD_SIZE), copying.GROUPS)
        values |= dict(zip(HEAD_KEYS, (groups * copying.GROUP, groups, copying.HEAD_SIZE), strict=True))
        values["rope_theta"] = copying.ROPE_THETA
    return Config(f"for {teacher.source.name}", values).sizes(head_norms=True)


def _check_taps(taps: Sequence[int], teacher: Teacher, way_out: str) -> None:
    """transformers gives the last layer's output only after the final norm."""
    if not taps or any(not 0 <= tap < teacher.layers for tap in taps):
        raise SpeccError(
            f"training can tap {teacher.source.name} after 0 to {teacher.layers - 1} layers, "
            f"not {list(taps)}; {way_out}"
        )


def token_counts(samples: Sequence[Sample], vocabulary: int) -> Any:
    prompts, answers = (
        np.bincount(np.concatenate(parts), minlength=vocabulary)
        for parts in zip(*(np.split(each.tokens, [each.start]) for each in samples), strict=True)
    )
    return answers + _PROMPT_WEIGHT * prompts


def _first_values(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """What adds to the residual stream or to the logits starts at nothing."""
    if any(part in name for part in ("o_proj", "down_proj", "markov_w2", "confidence_head")):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.ones(shape)
    return torch.randn(shape, generator=generator) * (shape[-1] ** -0.5 if len(shape) == 2 else 1)


def _main_components(embedding: Tensor, frequent: Tensor, rank: int) -> Tensor:
    """So that tokens which the target treats alike start out alike."""
    rows = embedding.float().cpu()
    rows = rows - rows[frequent].mean(0)
    directions = torch.linalg.eigh(rows[frequent].T @ rows[frequent]).eigenvectors[:, -rank:]
    components = rows @ directions
    return torch.nn.functional.pad(components / components.std(), (0, rank - components.shape[1]))
