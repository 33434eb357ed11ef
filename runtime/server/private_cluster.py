"""A Ray cluster for this machine alone: it listens on loopback, and calls no other host.

Ray has no public setting for either, so this reaches into it. tests/server/test_replicas.py checks both.
"""

import ipaddress
import os
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray.serve._private import replica


def start_private_cluster(cpus: int, **options: Any) -> None:
    # Unless clusters are off, Ray replaces a loopback address with the machine's, and listens on every one.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray's agent logs every second that the API server is missing.
    os.environ.setdefault("RAY_ROTATION_MAX_BYTES", str(16 << 20))
    # With no dashboard, all that the API server does is report usage. Even with that off, it first asks the
    # clouds' metadata services where it runs.
    with patch.object(Node, "start_api_server"):
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # or Ray would ask Google's about any that it found
            include_dashboard=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            **options,
        )


def keep_replica_port_private() -> None:
    """For a replica's constructor, after which Ray Serve opens a gRPC port on every address."""
    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        add_port = vars(replica)["add_port_to_grpc_server"]
        vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, "127.0.0.1:0")
