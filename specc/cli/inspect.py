"""`specc inspect`."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from specc.api import checked_threads
from specc.cli.arguments import ArtifactPath, AsJson, Threads
from specc.cli.terminal import write, write_fields, write_json, write_table
from specc.compiler.settings import STORED
from specc.runtime.artifact import Artifact, open_artifact
from specc.runtime.artifact.manifest import CheckReport, ProbeReport
from specc.runtime.errors import SpeccError
from specc.runtime.text.markup import summary


def inspect(
    path: ArtifactPath,
    graph: Annotated[bool, typer.Option("--graph", help="Print a drawing of the round, as SVG.")] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Run some rounds, and time each kernel.")
    ] = False,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Check an artifact and show what is in it."""
    if graph and (profile or as_json):
        raise SpeccError("--graph prints an SVG and nothing else; leave --profile and --json out")
    artifact = open_artifact(path)
    if graph:
        _write_drawing(artifact)
    elif profile:
        from specc.tools.inspection.profile import profile as measure

        (write_json if as_json else _write_profile)(measure(artifact, checked_threads(threads)))
    elif as_json:
        write_json(artifact.manifest)
    else:
        _write_contents(artifact)


def _write_drawing(artifact: Artifact) -> None:
    from specc.tools.inspection.calls import schedules
    from specc.tools.inspection.drawing import draw

    if sys.stdout.isatty():
        raise SpeccError("the drawing is an SVG; send it to a file, as in `--graph > round.svg`")
    manifest, kinds = artifact.metadata, schedules(artifact)
    title = f"{manifest.target.name} with {manifest.drafter.name}"
    write(draw(title, kinds.get("loop", kinds["round"])).encode("ascii", "xmlcharrefreplace").decode())


def _write_profile(profile: dict[str, Any]) -> None:
    total = sum(each["seconds"] for each in profile["kernels"])
    rows = [
        (
            each["kernel"],
            "drafter" if each["drafting"] else "target",
            str(each["launches"]),
            f"{each['seconds'] * 1e3:.3f}",
            f"{each['seconds'] / total:.1%}",
            f"{each['weight_bytes'] / each['seconds'] / 1e9:.1f}" if each["weight_bytes"] else "",
        )
        for each in profile["kernels"]
    ]
    write_table(("Kernel", "Of", "Launches", "ms", "Share", "Weights, GB/s"), rows)
    write(f"\n{total * 1e3:.2f} ms a round, after {profile['prompt_tokens']} random ids.\n")


def _write_contents(artifact: Artifact) -> None:
    manifest = artifact.metadata
    made_by = f"specc {manifest.specc_version}, artifact format {manifest.format_version}"
    write_fields([*summary_fields(artifact), ("Made by", made_by)])
    entries = [
        (name, str(entry.launches), size_text(entry.weight_bytes)) for name, entry in manifest.entries.items()
    ]
    passes = [
        (each.name, str(each.matches), "yes" if each.preserves_bits else "no") for each in manifest.passes
    ]
    files = [(name, size_text(record.size)) for name, record in manifest.files.items()]
    write("\n")
    write_table(("Entry point", "Launches", "Weights read"), entries)
    write("\n")
    write_table(("Pass", "Matches", "Keeps bits"), passes)
    write("\n")
    write_table(("File", "Size"), files)


def summary_fields(artifact: Artifact) -> list[tuple[str, str]]:
    manifest = artifact.metadata
    target, drafter, options = manifest.target, manifest.drafter, manifest.options
    memory, check, files = manifest.memory, manifest.check, manifest.files
    cache = memory.cache_per_token * options.context + memory.state_per_sequence
    fixed = f" and {size_text(memory.state_per_sequence)} a sequence" if memory.state_per_sequence else ""
    return [
        ("Artifact", str(artifact.path)),
        (
            "Target",
            _listed(
                target.name,
                _parameters(target.parameters, options.weights, target.formats),
                f"{target.layers} layers",
                f"vocabulary of {target.vocabulary}",
            ),
        ),
        *([("  note", target.note)] if target.note else []),
        (
            "Drafter",
            _listed(
                drafter.name if drafter.name == drafter.kind else f"{drafter.name} ({drafter.kind})",
                _parameters(drafter.parameters, options.draft_weights, drafter.formats),
                f"up to {options.max_draft_tokens} drafts a round",
                f"taps {list(drafter.taps)}" if drafter.taps else None,
                f"{drafter.slot_layout} slots" if drafter.slot_layout else None,
                f"window of {options.draft_window}" if options.draft_window else None,
                f"vocabulary of {options.draft_vocabulary}" if options.draft_vocabulary else None,
            ),
        ),
        *([("  note", drafter.note)] if drafter.note else []),
        (
            "Code",
            _listed(options.device, options.backend, options.isa, options.arch, options.fusion),
        ),
        ("Context", f"{options.context} tokens"),
        (
            "Text",
            _listed(
                "tokenizer" if "tokenizer.json" in files else "no tokenizer",
                "chat template" if "chat_template.jinja" in files else "no chat template",
                f"EOS ids {list(manifest.end_ids)}",
            ),
        ),
        *(summary(manifest.chat_format) if manifest.chat_format else []),
        *([("Check", _agreement(check))] if check else []),
        *([("Acceptance", _acceptance(manifest.probe))] if manifest.probe else []),
        ("Memory", f"{size_text(memory.weights + memory.workspace + cache)} with one full context"),
        ("  weights", size_text(memory.weights)),
        ("  workspace", size_text(memory.workspace)),
        ("  KV cache", f"{size_text(cache)}, at {size_text(memory.cache_per_token)} a token{fixed}"),
    ]


def _agreement(check: CheckReport) -> str:
    return f"logits within {check.max_logit_error:.1e} of the source on {check.tokens} tokens"


def _acceptance(probe: ProbeReport) -> str:
    shares = " ".join(f"{share:.0%}" for share in probe.acceptance)
    return f"{shares} by position, in {probe.rounds} greedy rounds on {probe.prompts}"


def _listed(*parts: str | None) -> str:
    return ", ".join(part for part in parts if part)


def _parameters(count: int, precision: str | None, formats: Mapping[str, int] | None) -> str | None:
    if not count:
        return None
    form = " as stored" if precision == STORED else f" in {precision}" if precision else ""
    if formats:
        shares = ((name, each / sum(formats.values())) for name, each in formats.items())
        form += f" ({', '.join(f'{share:.{int(share < 0.01)}%} {name}' for name, share in shares)})"
    return _scaled(count, 1000, ["", "K", "M", "B"]) + " parameters" + form


def size_text(count: int) -> str:
    return _scaled(count, 1024, [" B", " KiB", " MiB", " GiB"])


def _scaled(count: int, step: int, units: list[str]) -> str:
    power = max(power for power in range(len(units)) if power == 0 or count >= step**power)
    return f"{count / step**power:.{1 if power else 0}f}{units[power]}"
