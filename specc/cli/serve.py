"""`specc serve`."""

import importlib.util
import ipaddress
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import typer

from specc.api import check_resources
from specc.cli import arguments
from specc.cli.models import DraftName, ModelName, artifact_for, compiles_models, is_source
from specc.cli.terminal import note
from specc.frontend.sources.location import public_name
from specc.runtime.artifact import Artifact
from specc.runtime.errors import SpeccError

_EXTRAS = {"serve": ("fastapi", "uvicorn", "prometheus_client", "llguidance"), "ray": ("ray",)}


@compiles_models
def serve(
    model: ModelName,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="P", min=0, max=65535, help="0 takes any free one.")] = 8000,
    name: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="The model's name; repeat it for several. By default, MODEL's."),
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="SPECC_API_KEY", help="Ask clients for this bearer token."),
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Let web pages from here call the server; may be repeated."),
    ] = None,
    generation_config: Annotated[
        bool, typer.Option("--generation-config", help="Sample by default as the model's authors recommend.")
    ] = False,
    max_queue: Annotated[
        int, typer.Option(metavar="N", min=0, help="Sequences that may wait; more get status 429.")
    ] = 256,
    tool_format: Annotated[
        str | None, typer.Option(metavar="hermes|llama", help="By default, as the chat template suggests.")
    ] = None,
    draft_tokens: arguments.DraftTokens = "auto",
    cache_gb: arguments.CacheGb = None,
    prefix_cache: Annotated[
        bool, typer.Option(help="Keep prefixes that may come again, and let the draft table learn.")
    ] = True,
    threads: arguments.Threads = None,
    gpu: arguments.Gpu = None,
    drain_seconds: Annotated[
        int, typer.Option(metavar="S", min=0, help="How long SIGTERM waits for open requests.")
    ] = 120,
    replicas: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=1024, help="Run this many engines on Ray Serve.")
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="A Ray cluster to join. By default, one is started here."),
    ] = None,
    draft: DraftName = None,
    **compile_options: Any,
) -> None:
    """Serve a model behind OpenAI's and Anthropic's APIs."""
    if tool_format not in (None, "hermes", "llama"):
        raise SpeccError(f"--tool-format must be hermes or llama, not {tool_format!r}")
    if api_key is not None and not api_key.strip():
        raise SpeccError("--api-key is empty, which would let anyone in; give a key, or leave it out")
    if gpu is not None and ray_address:
        raise SpeccError("a Ray cluster assigns its own GPUs; leave out --gpu or --ray-address")
    if ray_address and not replicas:
        raise SpeccError("--ray-address is for replicas; add --replicas")
    for extra in ["serve", "ray"] if replicas else ["serve"]:
        if missing := [each for each in _EXTRAS[extra] if importlib.util.find_spec(each) is None]:
            raise SpeccError(
                f"serving needs {missing[0]}, which is missing; install specc with its {extra} extra"
            )
    from specc.runtime.loading import open_engine
    from specc.runtime.server.app import Server, ServerOptions
    from specc.runtime.server.listening import bind, listen, url_of
    from specc.runtime.server.origins import checked_origins, only_for

    check_resources(threads, cache_gb)
    guard = partial(only_for, checked_origins(cors_origin or []), has_key=bool(api_key))
    first, *others = name or [""]
    served = first or (public_name(model) if is_source(model) else None)
    drafts = arguments.parse_draft_tokens(draft_tokens)
    options = ServerOptions(served, api_key, max_queue, tool_format, drafts, tuple(others))
    loading = threads, cache_gb, prefix_cache, gpu
    with ExitStack() as resources:
        listener = resources.enter_context(bind(host, port))
        artifact = artifact_for(model, draft, compile_options, {"draft_tokens": options.draft_tokens})
        if generation_config:
            options = replace(options, sampling_defaults=_recommended(artifact))
        if not (api_key or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            note("specc: warning: anyone who can reach this port can use the model; consider --api-key")
        announce = partial(note, f"Serving {served or artifact.path.name} at {url_of(listener)}/v1")
        if replicas:
            from specc.runtime.server.replicas import replicated

            app = resources.enter_context(replicated(artifact, loading, options, replicas, ray_address))
            listen(guard(app), listener, drain_seconds, announce)
        else:
            resources.callback((engine := open_engine(artifact, *loading)).close)
            resources.callback((server := Server(artifact, engine, options)).scheduler.close)
            listen(guard(server.app), listener, drain_seconds, announce, lambda: server.scheduler.failure)


def _recommended(artifact: Artifact) -> Mapping[str, Any]:
    if (defaults := artifact.metadata.sampling_defaults) is None:
        raise SpeccError("this artifact is too old to hold the model's generation config; compile it again")
    listed = ", ".join(f"{name} {value}" for name, value in defaults.items())
    note(f"Sampling defaults from the model's generation config: {listed or 'it has none'}")
    return defaults
