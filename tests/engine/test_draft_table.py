"""The draft table: what it learns, who may read that, and how an artifact carries it."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from kit import VOCABULARY, drafted, tokens
from random_drafters import small_target
from tiers import beyond_ci

import specc
from specc.cli import main
from specc.runtime.artifact import open_artifact, seal
from specc.runtime.artifact.manifest import DRAFT_TABLE_FILE, DraftTableInfo
from specc.runtime.engine.draft_table import table_contents
from specc.runtime.engine.request import Request
from specc.runtime.server.metrics import Metrics
from specc.runtime.server.token_origins import TokenOrigins
from specc.tools.prompts import PromptEntry
from specc.tools.warm import warm

PROMPT, TREES = tokens(9), {"max_tokens": 30, "draft_tokens": 4, "tree": True}


@pytest.fixture(scope="module")
def artifact(target, tmp_path_factory):
    specc.compile(target, output=(path := tmp_path_factory.mktemp("table") / "artifact")).close()
    return path


@pytest.fixture
def warmed(artifact, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"ids": PROMPT}))
    path = shutil.copytree(artifact, tmp_path / "warmed")
    assert main(["warm", str(path), "--prompts", str(prompts), "--max-tokens", "30"]) == 0
    return path


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "seed": 1}])
def test_an_answer_teaches_later_ones_and_changes_no_token(artifact, options):
    with specc.load(artifact) as model:
        plain = model.generate(PROMPT, max_tokens=30, draft_tokens=0, **options)
        assert not table_contents(model._engine.rounds)
        first, second = (model.generate(PROMPT, **TREES, **options) for _ in range(2))
        assert model._engine.totals.accepted_from_table > 10
    assert first.token_ids == second.token_ids == plain.token_ids
    assert first.stats.tokens_per_round < 1.5 < 2 < second.stats.tokens_per_round


def test_rejected_rows_teach_too(artifact):
    with specc.load(artifact) as model:
        model.generate(PROMPT, **TREES)
        model._engine.freeze_table()
        before = table_contents(model._engine.rounds)
        model.generate(tokens(9, seed=1), **TREES)
        assert table_contents(model._engine.rounds) == before
    # An entry of each of three orders for each of 30 rows is the most that accepted rows could leave.
    assert len(before) // 44 > 3 * 30


def test_the_table_does_not_depend_on_the_threads(artifact):
    def contents(threads):
        with specc.load(artifact, threads) as model:
            model.generate([tokens(9, seed) for seed in range(3)], **TREES)
            return table_contents(model._engine.rounds)

    assert contents(1) == contents(3)


def test_with_no_prefix_cache_one_text_leaves_no_trace_for_the_next(warmed):
    secret = tokens(9, seed=2)
    with specc.load(warmed, prefix_cache=False) as model:
        before = table_contents(model._engine.rounds)
        first, second = (model.generate(secret, **TREES) for _ in range(2))
        model.generate(secret, max_tokens=30)
        assert table_contents(model._engine.rounds) == before == (warmed / DRAFT_TABLE_FILE).read_bytes()
    assert max(first.stats.tokens_per_round, second.stats.tokens_per_round) < 2


def test_a_warmed_artifact_drafts_from_its_first_request(artifact, warmed):
    with specc.load(artifact) as cold, specc.load(warmed, prefix_cache=False) as model:
        assert model.artifact.metadata.draft_table == DraftTableInfo(1, 30)
        request = Request(PROMPT, 30, draft_tokens=4, tree=True)
        origins = TokenOrigins(SimpleNamespace(request=request, spans=[]), has_draft_model=False)
        model._engine.submit(request)
        while model._engine.step():
            pass
        counted = Metrics(model._engine, "x").registry.get_sample_value(
            "specc:spec_decode_num_table_tokens_total", {"model_name": "x"}
        )
        result = cold.generate(PROMPT, **TREES)
    assert request.token_ids == result.token_ids and len(request.verifications) < 0.6 * len(drafted(result))
    assert [each["origin"] for each in origins.take("", 30, True)["tokens"]].count("table") == counted > 10


@pytest.mark.gpu
@beyond_ci
def test_a_gpu_stores_and_loads_the_same_table_as_the_definitions(gpu_backend, tmp_path):
    def table(path, **options):
        with specc.compile(small_target(), output=path, max_draft_tokens=2, context=14, **options) as model:
            warm(model, [PromptEntry([4, 9, 4], "", "")], max_tokens=4)
        with specc.load(path) as model:
            return np.frombuffer(table_contents(model._engine.rounds), "<i4")

    expected = table(tmp_path / "torch", backend="torch")
    assert len(expected)
    np.testing.assert_allclose(table(tmp_path / "gpu", device="cuda", backend=gpu_backend), expected, atol=2)


@pytest.mark.parametrize(
    ("column", "value", "version", "message"),
    [
        (3, VOCABULARY, 1, "not fit"),
        (4, -1, 1, "not fit"),
        (0, 1 << 20, 1, "not fit"),
        (0, 0, 2, "newer specc"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(warmed, column, value, version, message):
    manifest, words = open_artifact(warmed).metadata, np.fromfile(warmed / DRAFT_TABLE_FILE, "<i4")
    words[column] = value
    words[-1] += 1
    words.tofile(warmed / DRAFT_TABLE_FILE)
    with pytest.raises(specc.SpeccError, match="checksum"):
        specc.load(warmed)
    seal(warmed, replace(manifest, draft_table=DraftTableInfo(version, 30)))
    with pytest.raises(specc.SpeccError, match=message):
        specc.load(warmed)
