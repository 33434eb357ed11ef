"""A drafter in training, and its loss on a batch."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.drafters.dflash import DFlash
from specc.drafters.dspark import DSpark
from specc.drafters.formats.speculators_writer import vocabulary_maps
from specc.drafters.layers import SelfAttention
from specc.drafters.peagle import PEagle
from specc.ir.lazy import sources
from specc.training import columns, copying, objective
from specc.training.batches import Anchors, Reading
from specc.training.designs import Design, starts_copying
from specc.training.drafting import Texts, TrainingDrafts, draft
from specc.training.options import TrainingOptions
from specc.training.teacher import Teacher

_CONFIDENCE_WEIGHT = 0.5


class Student(nn.Module):
    tap_scales: Tensor
    ids: Tensor  # the target's token for each column of the logits

    def __init__(
        self, design: Design, teacher: Teacher, options: TrainingOptions, counts: Tensor, in_bfloat16: bool
    ) -> None:
        """`counts` say how common each token is."""
        super().__init__()
        self.config, self._teacher = design.config, teacher
        self._options, self._in_bfloat16 = options, in_bfloat16
        self.drafter = drafter = design.drafter()
        self.taps, self.drafts = drafter.choose_taps(teacher.layers), drafter.draft_counts()[0]
        if drafter.embed_tokens is not None:
            drafter.embed_tokens.requires_grad_(False)
        ids = drafter.token_ids()
        self.register_buffer("ids", torch.arange(drafter.tables.draft_vocabulary) if ids is None else ids)
        self.register_buffer("tap_scales", torch.ones(drafter.fc.in_features))
        self.to(teacher.device)
        for attention in (each for each in drafter.modules() if isinstance(each, SelfAttention)):
            attention.sizes = replace(drafter.sizes, frequencies=drafter.sizes.frequencies.to(teacher.device))
        self._head = teacher.head[self.ids] if len(self.ids) < teacher.vocabulary else teacher.head
        # On a CPU a large head would be most of a step. DSpark's serial head has weights for each column.
        is_sampled = teacher.device.type == "cpu" and len(self.ids) > columns.WORTH_SAMPLING
        self._popularity = counts[self.ids] if is_sampled and not isinstance(drafter, DSpark) else None
        if self._popularity is not None and drafter.lm_head:
            drafter.lm_head.requires_grad_(False)
        self.starts_copying = starts_copying(teacher, options)
        if self.starts_copying:
            copying.hold(drafter)

    def level_taps(self, reading: Reading) -> None:
        """A late layer's states can dwarf an early one's, and a block drafter has no norm before `fc`.

        So `fc` trains on scaled states, and takes the scales in when it is written.
        """
        if isinstance(self.drafter, DFlash):
            typical = reading.taps.flatten(0, 1).float().abs().median(0).values
            floors = typical.view(len(self.taps), -1).median(1, keepdim=True).values.clamp(min=1e-6)
            self.tap_scales = 1 / typical.view(len(self.taps), -1).maximum(floors).flatten()

    def propose(
        self, reading: Reading, anchors: Anchors, **wanted: Tensor | None
    ) -> tuple[TrainingDrafts, Texts]:
        teacher, taps = self._teacher, (reading.taps * self.tap_scales).chunk(len(self.taps), -1)
        texts = Texts(reading.tokens, taps, anchors.positions, teacher.embedding, teacher.head, **wanted)
        with torch.autocast(teacher.device.type, torch.bfloat16, enabled=self._in_bfloat16):
            return draft(self.drafter, texts), texts

    def forward(self, reading: Reading, anchors: Anchors, seed: int) -> Tensor:
        options, ids, head, numbers, shifts = self._options, self.ids, self._head, None, None
        if self._popularity is not None:
            needed = torch.cat([reading.tokens.flatten(), reading.picks])
            numbers, shifts = columns.sample(self._popularity, ids, needed, seed)
            ids, head = ids[numbers], head[numbers]
        drafts, texts = self.propose(reading, anchors, columns=numbers, every=anchors.every)
        wanted = objective.labels(self._teacher.logits(reading.finals, head, ids), options.loss, shifts)
        log_chances, picks = objective.log_chances(drafts.logits, shifts), reading.picks[anchors.rows]
        drafted = ids[drafts.logits.argmax(-1)]
        weights = objective.position_weights(drafted == picks, anchors.is_judged, options.position_weights)
        distances = objective.distances(log_chances, wanted[anchors.rows], options.loss)
        if drafts.firsts is not None:
            firsts = objective.distances(objective.log_chances(drafts.firsts, shifts), wanted, options.loss)
            distances = torch.cat([firsts.mean().expand_as(distances[..., :1]), distances[..., 1:]], -1)
        loss = (distances * weights).sum()
        if drafts.confidences is None:
            return loss
        follows_text = (drafted == texts.tokens_from(1, self.drafts)).cumprod(-1)
        is_reached = functional.pad(follows_text, (1, -1), value=1) * anchors.is_judged
        return loss + _CONFIDENCE_WEIGHT * objective.confidence_loss(
            drafts.confidences, drafted == picks, is_reached
        )

    def finished(self, calibration: tuple[float, float]) -> Design:
        """With the scales of the taps, and the gain and shift of the confidence, folded into its weights."""
        tensors = dict(self.drafter.state_dict())
        if "d2t" in tensors:
            tensors |= vocabulary_maps(self.ids.cpu(), self._teacher.vocabulary)
        if isinstance(self.drafter, PEagle) and not self._options.slim:  # the speculators package needs both
            tensors = {"embed_tokens.weight": self._teacher.embedding, "lm_head.weight": self._head} | tensors
        tensors["fc.weight"] = tensors["fc.weight"] * self.tap_scales
        if (name := "confidence_head.proj.weight") in tensors:
            (gain, shift), bias = calibration, name.replace("weight", "bias")
            tensors |= {name: tensors[name] * gain, bias: tensors[bias] * gain + shift}
        target = self._teacher.source.tensors()
        is_narrow = target[0].dtype != torch.float32 or any(map(sources, target))
        dtype = torch.bfloat16 if is_narrow else torch.float32
        stored = {
            name: each.to("cpu", dtype if each.is_floating_point() else None, copy=True).contiguous()
            for name, each in tensors.items()
        }
        return Design(self.config | {"dtype": str(dtype).removeprefix("torch.")}, stored)
