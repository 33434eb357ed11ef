"""The plan that `compile` prints, against what a process really takes."""

import subprocess
import sys

import pytest
from kit import tiny

import specc
from specc.ir.limits import BatchLimits

# With log-probabilities, or the logits would never be stored.
FULL_BATCH = """
import re, sys, specc, specc.runtime.loading
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
before = peak()
specc.load(sys.argv[1]).generate([[1, 2]] * 32, max_tokens=62, draft_tokens=int(sys.argv[2]), logprobs=True)
print(peak() - before)
"""


@pytest.mark.slow
def test_the_workspace_follows_the_draft_length_and_the_plan_is_near_the_peak(tmp_path):
    source, workspaces = tiny(vocab_size=100_000, hidden_size=64, num_hidden_layers=1), {}
    for drafts in (4, 16):
        with specc.compile(source, output=tmp_path / "out", max_draft_tokens=drafts, context=64) as model:
            memory = model.artifact.manifest["memory"]
        planned = memory["weights"] + memory["workspace"] + 32 * 64 * memory["cache_per_token"]
        command = [sys.executable, "-c", FULL_BATCH, tmp_path / "out", str(drafts)]
        assert int(subprocess.check_output(command)) == pytest.approx(planned, rel=0.2)
        workspaces[drafts] = memory["workspace"]
    assert workspaces[16] / workspaces[4] == pytest.approx(BatchLimits().rows / (32 * 5), rel=0.1)
