import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors
from source_kit import assert_refused, assert_same_logits, edit_json, save_tokenizer, tiny_model

from specc.frontend.sources.load import load_source
from specc.frontend.sources.location import locate


class FakeHub:
    """Serves one folder as every repository."""

    def __init__(self, root):
        self.remote, self.cache = root / "remote", root / "cache"
        self.error = None
        self.asked = []

    def model_info(self, repo, **_):
        self.asked.append(repo)
        if self.error:
            raise self.error
        files = [SimpleNamespace(rfilename=str(x.relative_to(self.remote))) for x in self.remote.rglob("*")]
        return SimpleNamespace(sha=self.cache.name, siblings=files)

    def snapshot_download(self, repo, local_files_only, **_):
        if not self.cache.exists():
            raise FileNotFoundError(repo)
        return str(self.cache)

    def hf_hub_download(self, repo, name, **_):
        (self.cache / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(self.remote / name, self.cache / name)

    def downloaded(self):
        return {path.name for path in self.cache.iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "model_info", hub.model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    tiny_model().save_pretrained(hub.remote, max_shard_size="8KB")
    save_tokenizer(hub.remote)
    return hub


def test_only_needed_files_are_fetched_and_they_serve_offline(hub):
    needed = {path.name for path in hub.remote.iterdir()}
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "model.onnx", "modeling.py"):
        (hub.remote / extra).touch()
    assert load_source("owner/tiny-1.5").name == "owner/tiny-1.5"
    assert hub.downloaded() == needed
    hub.error = ConnectionError("no route")
    assert_same_logits(load_source("owner/tiny-1.5"), tiny_model())


def test_a_named_tokenizer_overrides_and_fetches_no_weights(hub, tmp_path):
    tiny_model().save_pretrained(tmp_path / "local")
    save_tokenizer(tmp_path / "local", "own")
    assert '"own"' not in load_source("local", tokenizer="owner/tiny").text.tokenizer_json
    assert not any("safetensors" in name for name in hub.downloaded())


def test_offline_with_only_the_small_files_the_hub_is_blamed(hub):
    locate("owner/tiny", weights=False)
    hub.error = ConnectionError("no route")
    assert_refused("owner/tiny", "cached without its weights.*no route")
    assert locate("owner/tiny", weights=False) == hub.cache


def test_the_template_for_tools_is_fetched(hub):
    save_tokenizer(hub.remote, chat_template={"default": "plain", "tool_use": "with tools"})
    assert "with tools" in load_source("owner/tiny").text.chat_template


def test_a_quantized_model_is_refused_before_its_weights_are_fetched(hub):
    edit_json(hub.remote / "config.json", quantization_config={"quant_method": "hqq"})
    assert_refused("owner/tiny", "hqq")
    assert not any("safetensors" in name for name in hub.downloaded())


def test_a_gguf_repository_is_refused(hub):
    shutil.rmtree(hub.remote)
    hub.remote.mkdir()
    (hub.remote / "q4.gguf").touch()
    assert_refused("owner/tiny", "GGUF")


def test_a_failed_download(hub):
    (hub.remote / "model.safetensors").symlink_to("gone")
    assert_refused("owner/tiny", "could not be downloaded")


@pytest.mark.parametrize(
    ("error", "match"),
    [
        (errors.GatedRepoError, "is gated"),
        (errors.RepositoryNotFoundError, "check the spelling"),
        (errors.RevisionNotFoundError, "no such revision"),
        (ConnectionError, "is not cached"),
    ],
)
def test_hub_failures(hub, error, match):
    hub.error = error.__new__(error)  # The Hub's constructors want an HTTP response.
    assert_refused("owner/tiny", match)


@pytest.mark.parametrize(
    "name", ["model.pt", "./gone", "/no/such", "~/no-such", "a/b/c", "remote/gone", Path("a/b")]
)
def test_a_missing_path_is_not_sent_to_the_hub(hub, name):
    assert_refused(name, "does not exist", call=locate)
    assert hub.asked == []


def test_an_empty_name(hub):
    assert_refused("", "name is empty")


def test_a_drafter_s_mask_embedding_is_fetched(hub):
    (hub.remote / "mask_embedding.pt").write_bytes(b"PK")
    assert (locate("owner/tiny") / "mask_embedding.pt").exists()
