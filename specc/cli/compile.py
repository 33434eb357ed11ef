"""`specc compile`."""

import shlex
import time
from pathlib import Path
from typing import Annotated

import typer

from specc.cli.arguments import Tokenizer, TrustCode, parse_ids
from specc.cli.inspect import summary_fields
from specc.cli.terminal import note, progress_bar, write_fields
from specc.runtime.artifact import open_artifact

_MODEL_FILE_SUFFIXES = {".pt", ".pt2", ".pth", ".bin", ".safetensors"}


def compile_(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id, a folder or a file.")],
    draft: Annotated[
        str | None,
        typer.Option(
            metavar="DRAFTER", help="A released drafter or a small LM, given as MODEL is. By default, ngram."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help="The folder to write. By default, NAME.specc."),
    ] = None,
    device: Annotated[str, typer.Option(metavar="cpu|cuda", help="Where the artifact will run.")] = "cpu",
    arch: Annotated[
        str | None,
        typer.Option(
            metavar="sm_90", help="sm_80, sm_86, sm_89, sm_90, sm_100 or sm_120. By default, this GPU's."
        ),
    ] = None,
    backend: Annotated[
        str | None,
        typer.Option(metavar="tvm|triton|torch", help="By default, tvm on a CPU and triton on CUDA."),
    ] = None,
    fusion: Annotated[
        str,
        typer.Option(
            metavar="fused|separate|looped", help="One call a round, three, or one for several rounds."
        ),
    ] = "fused",
    weights: Annotated[
        str | None,
        typer.Option(
            metavar="f32|bf16|f16|fp8|int8|int4", help="The target's precision. By default, as stored."
        ),
    ] = None,
    draft_weights: Annotated[
        str | None,
        typer.Option(
            metavar="f32|bf16|f16|fp8|int8|int4", help="The drafter's precision. By default, the fastest."
        ),
    ] = None,
    draft_head: Annotated[
        str | None,
        typer.Option(
            metavar="shared|fp8|int8|int4",
            help="For a drafter that borrows the target's head: that, or a cheaper copy.",
        ),
    ] = None,
    max_draft_tokens: Annotated[
        int | None, typer.Option(metavar="K", help="The most drafts that a round can verify.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(metavar="N", help="The most tokens in a prompt and its output together.")
    ] = None,
    max_sequences: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The most requests in a batch. By default, 32 on a CPU and 128 on a GPU."
        ),
    ] = None,
    max_batch_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The most tokens in a round. By default, 288 on a CPU and 2,048 on a GPU."
        ),
    ] = None,
    tokenizer: Tokenizer = None,
    end_ids: Annotated[
        str | None,
        typer.Option(metavar="1,2", help="Token ids that end an output, in place of the model's own."),
    ] = None,
    isa: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="avx512_bf16, avx512_vnni, avx512, avx2 or portable. By default, this CPU's best.",
        ),
    ] = None,
    taps: Annotated[
        str | None,
        typer.Option(
            metavar="2,10,18", help="The target's states that the drafter reads: each after that many layers."
        ),
    ] = None,
    slot_layout: Annotated[
        str | None,
        typer.Option(
            metavar="fill-in|next-token",
            help="Which token a block's slot predicts. By default, as its format says.",
        ),
    ] = None,
    draft_window: Annotated[
        int | None,
        typer.Option(metavar="N", help="How far back the drafter attends, in place of its own windows."),
    ] = None,
    passes: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="Passes in order: NAME, default, -NAME, or FILE.py:NAME, which runs that file.",
        ),
    ] = None,
    check_passes: Annotated[
        bool, typer.Option("--check-passes", help="Run each graph after each pass, and compare the numbers.")
    ] = False,
    dump_ir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write each graph as text, after each pass that changes it."),
    ] = None,
    emit: Annotated[
        str | None,
        typer.Option(metavar="mlir|onnx", help="Also write prefill and the round for other toolchains."),
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Compile a model and its drafter into an artifact."""
    started = time.monotonic()
    output = output or default_output(model)
    ids = None if end_ids is None else parse_ids(end_ids, "--end-ids")
    with progress_bar("Starting the compiler") as progress:
        from specc.compiler.pipeline import compile_artifact  # imports torch, which no other command needs

        compile_artifact(
            model,
            draft=draft,
            output=output,
            device=device,
            backend=backend,
            fusion=fusion,
            weights=weights,
            draft_weights=draft_weights,
            draft_head=draft_head,
            max_draft_tokens=max_draft_tokens,
            context=context,
            max_sequences=max_sequences,
            max_batch_tokens=max_batch_tokens,
            tokenizer=tokenizer,
            end_ids=ids,
            isa=isa,
            arch=arch,
            taps=None if taps is None else parse_ids(taps, "--taps"),
            slot_layout=slot_layout,
            draft_window=draft_window,
            passes=passes,
            check_passes=check_passes,
            dump_ir=dump_ir,
            emit=emit,
            trust_code=trust_code,
            progress=progress,
        )
    artifact = open_artifact(output)
    write_fields(summary_fields(artifact))
    if warning := (artifact.manifest["probe"] or {}).get("warning"):
        note(f"specc: warning: {warning}")
    example = '"Why is the sky blue?"' if "tokenizer.json" in artifact.manifest["files"] else "--ids 1,2,3"
    note(
        f"Compiled in {time.monotonic() - started:.0f} s. Try: specc run {shlex.quote(str(output))} {example}"
    )


def default_output(model: str) -> Path:
    path = Path(model)
    if path.name in ("", ".."):
        path = path.resolve()
    # Not any suffix: the name SmolLM2-1.7B has none.
    return Path(f"{path.stem if path.suffix in _MODEL_FILE_SUFFIXES else path.name}.specc")
