"""The artifact format: a folder of files and a manifest that vouches for them. See docs/artifact.md."""

from specc.runtime.artifact.manifest import FORMAT_VERSION, GRAPH_FILE, MANIFEST, WEIGHTS_FILE
from specc.runtime.artifact.opening import Artifact, open_artifact
from specc.runtime.artifact.plan import PLAN_FILE
from specc.runtime.artifact.sealing import seal
from specc.runtime.artifact.staging import staged

__all__ = [
    "FORMAT_VERSION",
    "GRAPH_FILE",
    "MANIFEST",
    "PLAN_FILE",
    "WEIGHTS_FILE",
    "Artifact",
    "open_artifact",
    "seal",
    "staged",
]
