"""Each harness of `make fuzz` still runs, and its parser accepts its seeds."""

import importlib
import json

import pytest
from tiers import in_tiers

from fuzz import HARNESSES
from fuzz.mutation import Mutator


@pytest.mark.parametrize("name", in_tiers(HARNESSES, ["model_output", "prompt_files"]))
def test_a_harness_passes_on_its_seeds(tmp_path, name):
    harness = importlib.import_module(f"fuzz.{name}")
    seeds = harness.seeds(tmp_path)
    assert seeds and all(harness.check(each, tmp_path) for each in seeds)
    mutator = Mutator(seeds, harness.WORDS, lambda data, size: data[::-1])
    mutants = [json.loads(mutator(b"", 1 << 17, seed)) for seed in range(10)]
    assert any(each not in seeds for each in mutants)
    assert all(list(map(type, each.values())) == list(map(type, seeds[0].values())) for each in mutants)
