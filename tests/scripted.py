"""An engine that plays back given tokens, for testing all that sits above the real one.

Run as a program, it is the `specc` command over that engine.
"""

import contextlib
import itertools
import sys
import types
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from specc.cli import main
from specc.runtime.artifact import PLAN_FILE, seal, staged
from specc.runtime.artifact.manifest import (
    CheckReport,
    ChosenOptions,
    DrafterInfo,
    EntryCost,
    Manifest,
    MemoryUse,
    PassReport,
    TargetInfo,
)
from specc.runtime.artifact.plan import DrafterTraits, TorchPlan
from specc.runtime.artifact.records import to_json
from specc.runtime.artifact.tables import COLUMNS
from specc.runtime.engine.request import TokenLogprobs, Verification

BOS, EOS, VOCABULARY = 256, 257, 264
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ cue }}a:"
MANIFEST = Manifest(
    target=TargetInfo("tiny", 1_700_000, VOCABULARY, layers=2),
    drafter=DrafterInfo("ngram", "ngram", 0, max_drafts=7, taps=(), slot_layout=None),
    options=ChosenOptions("cpu", "tvm", "fused", "bf16", "bf16", "shared", 128, 7, 15, 32, 288, None, "avx2"),
    end_ids=(EOS,),
    special_tokens={"bos_token": "<s>"},
    passes=(PassReport("raise_linear", 15, preserves_bits=True),),
    memory=MemoryUse(weights=3 << 20, workspace=1 << 20, cache_per_token=8192),
    entries={"round": EntryCost(launches=31, weight_bytes=3 << 20)},
    check=CheckReport(max_logit_error=2e-6, tokens=24),
)
EMPTY_PLAN = TorchPlan(0, 0, 32, {}, (0, 0), 0, {}, {}, COLUMNS, {}, DrafterTraits(), None, {}, {}, {})


def byte_tokenizer(words=()):
    """Byte-level BPE in which a byte's id is its value, followed by BOS, EOS and `words` (as bytes)."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = {byte: chr(byte) for byte in visible} | {byte: chr(256 + n) for n, byte in enumerate(hidden)}
    tokens = [letters[byte] for byte in range(256)] + ["<s>", "</s>"]
    tokens += ["".join(letters[byte] for byte in word) for word in words]
    tokenizer = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def ids_of(text):
    return list(text.encode())


def seal_as(folder, name="tiny", context=128, vocabulary=VOCABULARY, **changes):
    (folder / PLAN_FILE).write_text(to_json(EMPTY_PLAN))
    target = replace(MANIFEST.target, name=name, vocabulary=vocabulary)
    options = replace(MANIFEST.options, context=context)
    seal(folder, replace(MANIFEST, target=target, options=options, **changes))


def write_artifact(output, *, tokenizer=True, template=TEMPLATE, stage=staged, **changes):
    with stage(Path(output)) as folder:
        if tokenizer:
            byte_tokenizer().save(str(folder / "tokenizer.json"))
        if tokenizer and template:
            (folder / "chat_template.jinja").write_text(template)
        seal_as(folder, **changes)
    return output


class ScriptedEngine:
    """Answers every request with `script`, over and over. All drafts are accepted; "auto" is three."""

    longest_text = sys.maxsize

    def __init__(self, script=(*b"Hello there.", EOS)):
        self.script = script
        self.submitted = []
        self.live = {}
        self.batch_sizes = []
        self.closed = 0

    def submit(self, request):
        self.submitted.append(request)
        self.live[request] = itertools.islice(itertools.cycle(self.script), len(request.token_ids), None)

    def step(self):
        self.batch_sizes.append(len(self.live))
        batch = list(itertools.islice(self.live.items(), MANIFEST.options.max_sequences))
        for request, script in batch:
            drafts = 3 if request.draft_tokens is None else request.draft_tokens
            block = list(itertools.islice(script, drafts + 1 if request.token_ids else 1))
            if request.token_ids:
                request.verifications.append(Verification(block[:-1], drafts))
            for token in block:
                request.token_ids.append(token)
                if request.top_logprobs is not None:
                    request.logprobs.append(
                        TokenLogprobs(token, -0.5, [(token, -0.5)][: request.top_logprobs])
                    )
                if token in request.end_ids or len(request.token_ids) == request.max_tokens:
                    request.finish_reason = "stop" if token in request.end_ids else "length"
                    self.cancel(request)
                    break
        return [types.SimpleNamespace(request=request) for request, _ in batch]

    def cancel(self, request):
        self.live.pop(request, None)

    def reset(self):
        self.live.clear()

    def close(self):
        self.closed += 1


def loading_module(engine):
    """Takes the place of `specc.runtime.loading`."""

    def open_engine(artifact, threads=None, *_):
        engine.threads = threads
        return engine

    return types.SimpleNamespace(open_engine=open_engine)


def compiler_module(calls):
    """Takes the place of `specc.compiler.pipeline`."""

    def compilation(model, draft, settings, folder, **options):
        return types.SimpleNamespace(model=model, draft=draft, settings=settings, folder=folder, **options)

    def run(job, progress):
        calls.append(job)
        if progress:
            progress("Capturing [/target]", 0.5)
        write_artifact(
            job.folder, name=str(job.model), inputs_key=job.inputs_key, stage=contextlib.nullcontext
        )

    return types.SimpleNamespace(Compilation=compilation, run_to_an_artifact=run)


if __name__ == "__main__":
    sys.modules["specc.runtime.loading"] = loading_module(ScriptedEngine())
    status = main()
    assert not {"torch", "transformers", "tvm"} & set(sys.modules)
    sys.exit(status)
