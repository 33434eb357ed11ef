"""Several engines on Ray Serve, behind one port. Requests that begin alike go to the same one."""

import asyncio
import json
import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
import xxhash
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError
from ray.serve.request_router import FIFOMixin, RequestRouter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specc.runtime.artifact import Artifact, open_artifact
from specc.runtime.errors import SpeccError
from specc.runtime.executors.gpu.driver import Device, NoGpuError
from specc.runtime.executors.machine import usable_cores
from specc.runtime.loading import checked_gpu, open_engine
from specc.runtime.server.app import Server, ServerOptions, page, until_disconnect
from specc.runtime.server.bodies import BodyReader, authorise, parse_json
from specc.runtime.server.errors import ApiError, queue_full
from specc.runtime.server.private_cluster import keep_replica_port_private, start_private_cluster
from specc.runtime.server.reports import SECONDS_BETWEEN_REPORTS, ReplicaMetrics, ReportBoard
from specc.runtime.server.request_log import FIGURES

_LOG = logging.getLogger("specc")
_PREFIX_CHARACTERS = 512
_ATTEMPTS = 3
_SECONDS_FOR_STATUS = 5
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")

Loading = tuple[int | None, float | None, bool, int | None]  # the last arguments of `open_engine`


def prefix_of(body: bytes | bytearray) -> str:
    """The start of a prompt, or of a chat up to its first question, which its later turns repeat."""
    with suppress(ApiError, LookupError, TypeError, AttributeError):
        request = parse_json(body)
        if messages := request.get("messages") or request.get("input"):
            messages = [{"content": messages}] if isinstance(messages, str) else messages
            asked = next((i for i, each in enumerate(messages) if each.get("role") == "user"), 0)
            system = filter(None, [request.get("system") or request.get("instructions")])
            request["prompt"] = [*system, *(each.get("content") for each in messages[: asked + 1])]
        return json.dumps(request["prompt"])[:_PREFIX_CHARACTERS]
    return ""


class PrefixRouter(FIFOMixin, RequestRouter):
    """Rendezvous hashing: a prefix moves only if its replica dies, or has a full batch."""

    async def choose_replicas(self, candidate_replicas: Any, pending_request: Any = None) -> Any:
        prefix = pending_request.args[0] if pending_request else ""
        scores = {
            xxhash.xxh3_64_intdigest(f"{x.replica_id} {prefix}".encode()): x for x in candidate_replicas
        }
        return [[scores[each]] for each in sorted(scores)]


class Replica:
    def __init__(self, path: str, loading: Loading, options: ServerOptions, board: Any) -> None:
        keep_replica_port_private()
        artifact = open_artifact(path)
        self._server = Server(artifact, open_engine(artifact, *loading), options)
        self._name, self._board = f"{serve.get_replica_context().replica_tag}:{os.getpid()}", board
        self._header = b"x-specc-replica", self._name.encode()
        threading.Thread(target=self._report_until_failure, daemon=True).start()

    def _report_until_failure(self) -> None:
        while not self._server.scheduler.failure:
            self._board.post.remote(self._name, list(self._server.metrics.registry.collect()))
            time.sleep(SECONDS_BETWEEN_REPORTS)
        _LOG.error("the engine has stopped: %s", self._server.scheduler.failure)
        os._exit(1)  # Ray starts another

    async def answer(self, prefix: str, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        inbox, outbox = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        inbox.put_nowait({"type": "http.request", "body": body})
        task = asyncio.create_task(self._server.app(scope, inbox.get, outbox.put))
        task.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while message := await outbox.get():
                if "headers" in message:
                    yield {**message, "headers": [*message["headers"], self._header]}
                else:
                    yield {**message, FIGURES: scope.get(FIGURES, "")}
        finally:
            inbox.put_nowait({"type": "http.disconnect"})


class _Front:
    """A request whose replica dies starts again on another, unless some of its answer has been sent."""

    def __init__(self, handle: Any, board: Any, api_key: str | None) -> None:
        self._answer, self._api_key = handle.options(stream=True).answer, api_key
        self._board, self._bodies = board, BodyReader()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope["method"], scope["path"]) == ("GET", "/"):
            return await page()(scope, receive, send)
        try:
            if scope["path"] != "/health":
                authorise(Request(scope), self._api_key)
            if scope["method"] == "GET" and scope["path"] in ("/health", "/metrics"):
                return await (await self._status(scope["path"]))(scope, receive, send)
            prefix, body = await self._bodies.read(
                Request(scope, receive), lambda x: (prefix_of(x), bytes(x))
            )
            await until_disconnect(self._forward(scope, prefix, body, send), receive)
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)

    async def _status(self, path: str) -> Response:
        reports = {}
        with suppress(RayActorError, TimeoutError):
            reports = await asyncio.wait_for(self._board.recent.remote(), _SECONDS_FOR_STATUS)
        if not reports:
            raise ApiError("no replica is running; see Ray's logs", status=503)
        if path == "/health":
            return JSONResponse({"status": "ok"})
        return Response(generate_latest(ReplicaMetrics(reports)), media_type=CONTENT_TYPE_LATEST)

    async def _forward(self, scope: Scope, prefix: str, body: bytes, send: Send) -> None:
        lost = ApiError("the replica died; send the request again", status=503)
        forwarded = {key: scope[key] for key in _SCOPE_KEYS}
        for _ in range(_ATTEMPTS):
            messages, held, has_begun = self._answer.remote(prefix, forwarded, body), [], False
            try:
                async for message in messages:
                    scope[FIGURES] = message.pop(FIGURES, "")
                    held.append(message)
                    while held and message["type"] == "http.response.body":
                        has_begun = True
                        await send(held.pop(0))
                return
            except BackPressureError:
                raise queue_full() from None
            except RayActorError:
                if has_begun:
                    return await send(
                        {"type": "http.response.body", "body": lost.end_of_stream(scope["path"])}
                    )
            except asyncio.CancelledError:
                messages.cancel()
                raise
        raise lost


@contextmanager
def replicated(
    artifact: Artifact, loading: Loading, options: ServerOptions, count: int, address: str | None
) -> Iterator[ASGIApp]:
    """Every node must have the artifact at the same path. A chosen GPU is the first local replica's."""
    if loading[3] is not None:
        # Ray shares out the visible GPUs, and each replica sees its own as number 0.
        os.environ[_VISIBLE_GPUS] = gpus_from(checked_gpu(artifact, loading[3]), count)
    threads = loading[0] or max(usable_cores() // (1 if address else count), 1)
    needs = {"CPU": threads, "GPU": int(artifact.metadata.options.device == "cuda")}
    name = f"specc-{xxhash.xxh3_64_hexdigest(f'{artifact.path} {options.name}'.encode())}"
    deployment: Any = serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options={"num_cpus": needs["CPU"], "num_gpus": needs["GPU"]},
        max_ongoing_requests=artifact.plan.max_sequences,
        max_queued_requests=options.max_queue + 1,
        max_constructor_retry_count=2,
        request_router_config={"request_router_class": PrefixRouter},
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    quietly: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        try:
            if address:
                ray.init(address, **quietly)
            else:
                start_private_cluster(count * threads, **quietly)
            _check_room(count, needs, may_grow=bool(address))
            board = ray.remote(num_cpus=0, max_restarts=-1)(ReportBoard).remote()
            serve.start(proxy_location="Disabled")
            bound = deployment.bind(
                str(artifact.path.resolve()), (threads, *loading[1:3], None), options, board
            )
            handle = serve.run(bound, name=name, route_prefix=None)
        except (OSError, RuntimeError, ValueError) as error:
            cause = str(error).strip().rpartition("\n")[2][:300]
            raise SpeccError(
                f"the replicas did not start: {cause}; try it without --replicas, or check Ray"
            ) from error
        try:
            yield _Front(handle, board, options.api_key)
        finally:
            serve.delete(name)
    finally:
        ray.shutdown()


def gpus_from(first: int, count: int) -> str:
    """A value for CUDA_VISIBLE_DEVICES that leaves those of this process's GPUs."""
    try:
        Device(first + count - 1).close()  # or Ray would wait for ever for one that is missing
    except NoGpuError as error:
        raise SpeccError(f"the replicas need GPUs, but {error}") from error
    visible = os.environ.get(_VISIBLE_GPUS)
    names = visible.split(",") if visible else [str(each) for each in range(first + count)]
    return ",".join(names[first : first + count])


def _check_room(count: int, needs: dict[str, int], may_grow: bool) -> None:
    """Ray would wait in silence for a replica that has no place."""

    def fitting(resources: dict[str, float]) -> int:
        return min(int(resources.get(kind, 0) // amount) for kind, amount in needs.items() if amount)

    room = sum(fitting(node["Resources"]) for node in ray.nodes() if node["Alive"])
    if may_grow:  # others use it too
        room = min(room, fitting(ray.available_resources()))
    if room < count:
        each = " and ".join(f"{amount} {kind}(s)" for kind, amount in needs.items() if amount)
        shortage = f"Ray has room for {room} of {count} replicas with {each} each"
        if not may_grow:
            raise SpeccError(f"{shortage}; lower --replicas")
        _LOG.warning("specc: %s; waiting for more, unless you lower --replicas or --threads", shortage)
