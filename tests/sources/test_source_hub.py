import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors
from source_kit import assert_refused, assert_same_logits, edit_json, save_tokenizer, tiny_model

from specc.compiler.cache import inputs_key
from specc.compiler.settings import Settings
from specc.frontend.sources.gguf.file_names import choose
from specc.frontend.sources.load import load_source
from specc.frontend.sources.location import locate


class FakeHub:
    """Serves one folder as every repository."""

    def __init__(self, root):
        self.remote, self.cache = root / "remote", root / "cache"
        self.error = None
        self.asked, self.revisions = [], []

    def model_info(self, repo, revision, **_):
        self.asked.append(repo)
        self.revisions.append(revision)
        if self.error:
            raise self.error
        files = [SimpleNamespace(rfilename=str(x.relative_to(self.remote))) for x in self.remote.rglob("*")]
        return SimpleNamespace(sha=self.cache.name, siblings=files)

    def snapshot_download(self, repo, local_files_only, **_):
        if not self.cache.exists():
            raise FileNotFoundError(repo)
        return str(self.cache)

    def hf_hub_download(self, repo, name, revision):
        self.revisions.append(revision)
        (copy := self.cache / name).parent.mkdir(parents=True, exist_ok=True)
        return copy if copy.exists() else shutil.copy(self.remote / name, copy)

    def downloaded(self):
        return {str(path.relative_to(self.cache)) for path in self.cache.rglob("*") if path.is_file()}


def serving(hub, monkeypatch):
    monkeypatch.chdir(hub.remote.parent)
    monkeypatch.setattr(huggingface_hub, "model_info", hub.model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    return hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = serving(FakeHub(tmp_path), monkeypatch)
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


SHARDS = [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
GGUFS = [
    *(f"tiny-{each}.gguf" for each in ("Q4_K_M", "UD-Q4_K_M", "Q4_K_S", "IQ4_XS", "BF16", "Q6_K", "Q6_K_L")),
    *("tiny.q5_0.gguf", "tiny-v2.q5_0.gguf", "tiny-Q2_K-00001-of-00002.gguf", *SHARDS),
    *(
        "mmproj-F16.gguf",
        "mmproj-tiny-Q8_0.gguf",
        "mtp-tiny-Q8_0.gguf",
        "tiny-DFlash-BF16.gguf",
        "imatrix.gguf",
    ),
]


@pytest.fixture
def ggufs(tmp_path, monkeypatch):
    hub = serving(FakeHub(tmp_path), monkeypatch)
    (hub.remote / "Q8_0").mkdir(parents=True)
    for name in GGUFS:
        (hub.remote / name).write_bytes(b"GGUF")
    return hub


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("tiny:q4_k_m", ["tiny-Q4_K_M.gguf"]),
        ("tiny:UD-Q4_K_M", ["tiny-UD-Q4_K_M.gguf"]),
        ("tiny:Q6_K", ["tiny-Q6_K.gguf"]),
        ("tiny:Q8_0", SHARDS),
        ("tiny-MTP:Q8_0", SHARDS),
        ("tiny:bf16", ["tiny-BF16.gguf"]),
        ("tiny:tiny.q5_0.gguf", ["tiny.q5_0.gguf"]),
        ("tiny:v2", ["tiny-v2.q5_0.gguf"]),
        ("tiny:mtp", ["mtp-tiny-Q8_0.gguf"]),
        ("tiny:dflash", ["tiny-DFlash-BF16.gguf"]),
    ],
)
def test_a_quantization_fetches_its_files_alone_and_serves_offline(ggufs, name, files):
    assert locate(f"owner/{name}", weights=False) == ggufs.cache / files[0]
    assert ggufs.downloaded() == set(files)
    ggufs.error = ConnectionError("no route")
    assert locate(f"owner/{name}") == ggufs.cache / files[0]
    assert_refused("owner/tiny:IQ4_XS", "cached without IQ4_XS.*no route", call=locate)


@pytest.mark.parametrize(
    ("name", "match"),
    [
        ("", "only GGUF.*tiny:QUANT.* BF16, IQ4_XS, Q2_K, .*, Q8_0, UD-Q4_K_M, tiny-v2.q5_0, tiny.q5_0$"),
        (":Q4_K", "no GGUF model for Q4_K;.*Q4_K_M, Q4_K_S"),
        (":F16", "no GGUF model for F16"),
        (":Q5_0", "several.*one of tiny-v2.q5_0, tiny.q5_0$"),
        (":Q2_K", "lacks tiny-Q2_K-00002-of-00002.gguf"),
    ],
)
def test_the_choices_are_listed_before_anything_is_fetched(ggufs, name, match):
    assert_refused(f"owner/tiny{name}", match, call=locate)
    assert not ggufs.cache.exists()


def test_a_repository_of_drafters_offers_them():
    assert choose(["a-DFlash-Q8_0.gguf", "dflash-a-BF16.gguf"], "z/a-drafts", "bf16") == [
        "dflash-a-BF16.gguf"
    ]


def test_a_quantization_needs_gguf_files(hub):
    assert_refused("owner/tiny:Q8_0", "no GGUF model; leave out :Q8_0")


@pytest.mark.parametrize("name", ["owner/tiny:Q8_0@refs/pr/1", "owner/tiny@refs/pr/1:Q8_0"])
def test_a_revision_is_fetched_at_one_commit(ggufs, name):
    assert locate(name) == ggufs.cache / SHARDS[0]
    assert (ggufs.asked, ggufs.revisions) == (["owner/tiny"], ["refs/pr/1", "refs/pr/1", ggufs.cache.name])


def test_a_target_and_a_tokenizer_each_have_their_own_revision(hub):
    assert load_source("owner/tiny@v1", tokenizer="owner/words@v2").name == "owner/tiny@v1"
    assert set(hub.asked) == {"owner/tiny", "owner/words"}
    assert set(hub.revisions) == {"v1", "v2", hub.cache.name}


def test_the_cache_key_follows_the_commit_that_a_revision_names(hub, tmp_path):
    def keys():
        return {
            inputs_key("owner/tiny@v1", None, Settings()),
            inputs_key(hub.remote, "owner/tiny@v1", Settings()),
            inputs_key(hub.remote, None, Settings(tokenizer="owner/tiny@v1")),
        }

    before = keys()
    assert keys() == before
    hub.cache = tmp_path / "another-commit"
    assert len(before | keys()) == 6


@pytest.mark.parametrize("is_local", [False, True])
def test_the_cache_key_of_a_gguf_model_follows_each_shard_and_nothing_beside(ggufs, is_local):
    folder = ggufs.remote if is_local else ggufs.cache
    name = folder / SHARDS[0] if is_local else "owner/tiny:Q8_0"
    before = inputs_key(name, None, Settings())
    (folder / "Q8_0" / "config.json").write_text("{}")
    assert inputs_key(name, None, Settings()) == before != inputs_key("owner/tiny:Q6_K", None, Settings())
    (folder / SHARDS[1]).write_bytes(b"GGUF, again")
    assert inputs_key(name, None, Settings()) != before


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
    "name",
    [
        *("model.pt", "./gone", "/no/such", "~/no-such", "a/b/c", "remote/gone", Path("a/b")),
        *("a/b@2.gguf", "a/b.gguf:Q8_0", "a/b:c:d", "a/b@"),
    ],
)
def test_a_missing_path_is_not_sent_to_the_hub(hub, name):
    assert_refused(name, "does not exist", call=locate)
    assert hub.asked == []


def test_an_empty_name(hub):
    assert_refused("", "name is empty")


def test_a_drafter_s_mask_embedding_is_fetched(hub):
    (hub.remote / "mask_embedding.pt").write_bytes(b"PK")
    assert (locate("owner/tiny") / "mask_embedding.pt").exists()
