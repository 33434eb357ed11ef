import io
import json
import zipfile

import pytest
import torch
from source_kit import IDS, TouchesOnLoad, assert_refused, save_tokenizer, tiny_model
from tiers import in_tiers
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from specc.frontend.sources.archive import reader
from specc.frontend.sources.archive.allowed import is_plain_expression, is_plain_operator
from specc.frontend.sources.load import load_source

pytestmark = pytest.mark.filterwarnings("ignore:No complete tensor", "ignore:.*LeafSpec")

PROGRAM = "models/model.json"
WEIGHTS = "data/weights/model_weights_config.json"


class Decoder(nn.Module):
    """Has one of each thing that an ordinary archive holds."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(16, 8)
        self.head = nn.Linear(8, 16, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("positions", torch.randn(8, 66).T[1:])
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)
        self.offset = torch.randn(8).bfloat16()

    def forward(self, input_ids):
        length = input_ids.shape[1]
        with torch.no_grad():
            positions = self.positions[:length] * self.scale
        with torch.autocast("cpu", enabled=False):
            x = self.embedding(input_ids) + positions + self.offset
        future = torch.ones(length + 1, length + 1, dtype=torch.bool).triu(1)[1:, 1:]
        scores = (x @ x.mT / length**0.5).masked_fill(future, float("-inf"))
        return {
            "logits": self.head(
                torch.cat(torch.einsum("bts,bsd->btd", scores.softmax(-1), x).chunk(2, -1), -1)
            )
        }


def interpret(program, *user_inputs):
    state, given = program.state_dict | program.constants, iter(user_inputs)
    inputs = [
        state[spec.target] if spec.target else next(given) for spec in program.graph_signature.input_specs
    ]
    outputs = torch.fx.Interpreter(program.graph_module).run(*inputs)
    return pytree.tree_unflatten(outputs, program.call_spec.out_spec)


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(scope="module")
def exported():
    model = Decoder().eval()
    program = torch.export.export(model, (IDS,), dynamic_shapes=({1: Dim("length", min=2, max=64)},))
    torch.export.save(program, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as file:
        return model, {name.partition("/")[2]: file.read(name) for name in file.namelist()}


class Archive:
    """A copy of the exported archive to alter."""

    def __init__(self, folder, model, entries):
        self.path, self.marker, self.model = folder / "model.pt", folder / "ran", model
        self.entries = {k: json.loads(v) if k.endswith(".json") else v for k, v in entries.items()}
        self.module = self.entries[PROGRAM]["graph_module"]
        self.touch = f"open({str(self.marker)!r}, 'w').close()"

    def write(self, method=zipfile.ZIP_STORED):
        with zipfile.ZipFile(self.path, "w", method) as file:
            for name, value in self.entries.items():
                file.writestr(f"model/{name}", value if isinstance(value, bytes) else json.dumps(value))
        return self.path

    def assert_loads(self, **options):
        program = load_source(self.write(), **options).model
        assert torch.equal(interpret(program, IDS[:, :5])["logits"], self.model(IDS[:, :5])["logits"])
        return program

    def assert_needs_the_flag(self, match):
        assert_refused(self.write(), f"{match}.*could run code.*--trust-code")
        assert not self.marker.exists()


@pytest.fixture
def archive(tmp_path, exported):
    return Archive(tmp_path, *exported)


def test_an_ordinary_archive_loads_with_no_flag(archive):
    program = archive.assert_loads()
    assert [(r.lower, r.upper) for r in program.range_constraints.values()] == [(2, 64)]
    assert program.state_dict["head.weight"].data_ptr() == program.state_dict["embedding.weight"].data_ptr()


def test_what_lies_beside_an_archive_is_picked_up(archive, tmp_path):
    source = load_source(archive.write())
    assert (source.name, source.context, source.end_ids, source.text) == ("model.pt", None, (), None)
    save_tokenizer(tmp_path)
    assert load_source(tmp_path).end_ids == (2,)
    (tmp_path / "config.json").write_text('{"model_type": "mine", "max_seq_len": 48, "eos_token_id": 4}')
    source = load_source(archive.path)
    assert (source.context, source.end_ids, source.text.eos_id) == (48, (4, 2), 2)


@pytest.mark.parametrize(("family", "decompose"), in_tiers([("llama", False), ("gpt2", True)]))
def test_a_hugging_face_model_exported_with_keywords(tmp_path, family, decompose):
    model = tiny_model(family, num_hidden_layers=1)
    shapes = {"input_ids": {1: Dim.DYNAMIC}, "use_cache": None}
    program = torch.export.export(model, (), {"input_ids": IDS, "use_cache": False}, dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions() if decompose else program, tmp_path / "model.pt2")
    loaded = load_source(tmp_path / "model.pt2").model
    torch.testing.assert_close(interpret(loaded, IDS[:, :4], False)["logits"], model(IDS[:, :4]).logits)


def test_an_archive_exported_on_a_gpu_is_read_on_the_cpu(archive):
    for name in (PROGRAM, WEIGHTS):
        text = json.dumps(archive.entries[name])
        archive.entries[name] = text.replace('"cpu", "index": null', '"cuda", "index": 0').encode()
    assert b'"cuda"' in archive.entries[PROGRAM]
    archive.assert_loads()


def test_parts_that_are_not_needed_are_never_touched(archive, tmp_path, monkeypatch):
    (tmp_path / "imported_by_treespec.py").write_text(archive.touch)
    monkeypatch.syspath_prepend(tmp_path)
    signature = archive.module["module_call_graph"][0]["signature"]
    protocol, tree = json.loads(signature["out_spec"])
    factory = {"default_factory_module": "imported_by_treespec", "default_factory_name": "x"}
    tree |= {"type": "collections.defaultdict", "context": factory | {"dict_context": ["logits"]}}
    signature["out_spec"] = json.dumps([protocol, tree])
    archive.entries["data/sample_inputs/model.pt"] = pickled((TouchesOnLoad(archive.marker),))
    archive.entries["data/aotinductor/model/model.so"] = b"not a library"
    archive.entries[PROGRAM]["guards_code"] = [archive.touch]
    assert archive.assert_loads()._guards_code == []
    assert not archive.marker.exists()


def test_a_pickled_weight_needs_the_flag(archive):
    archive.entries[WEIGHTS]["config"]["positions"] |= {"use_pickle": True, "path_name": "weight_9"}
    archive.entries["data/weights/weight_9"] = pickled(TouchesOnLoad(archive.marker))
    archive.assert_needs_the_flag("pickled object positions")
    archive.entries["data/weights/weight_9"] = pickled(archive.model.positions)
    archive.assert_loads(trust_code=True)


def test_older_layouts_need_the_flag(archive):
    archive.entries["data/weights/model.pt"] = pickled(TouchesOnLoad(archive.marker))
    archive.assert_needs_the_flag("older torch")
    with zipfile.ZipFile(archive.path, "w") as file:
        file.writestr("serialized_exported_program.json", "{}")
    assert_refused(archive.path, "torch 2.7.*--trust-code")


def test_code_in_a_shape_needs_the_flag(archive):
    archive.module["graph"]["tensor_values"]["input_ids"]["sizes"][1]["as_expr"]["expr_str"] = archive.touch
    archive.assert_needs_the_flag("shape expression open")


def test_code_in_a_name_needs_the_flag(archive):
    renamed = json.dumps(f"input_ids={archive.touch}")
    archive.entries[PROGRAM] = json.dumps(archive.entries[PROGRAM]).replace('"input_ids"', renamed).encode()
    archive.assert_needs_the_flag("name input_ids=")


def test_a_foreign_operator_needs_the_flag_inside_a_subgraph_too(archive):
    arguments = [argument["arg"] for node in archive.module["graph"]["nodes"] for argument in node["inputs"]]
    subgraph = next(argument["as_graph"]["graph"] for argument in arguments if "as_graph" in argument)
    subgraph["nodes"][0]["target"] = "torch.ops.mine.fused.default"
    archive.assert_needs_the_flag("operator torch.ops.mine.fused")
    assert_refused(archive.path, "custom operators", trust_code=True)


@pytest.mark.parametrize(
    "target",
    [
        "torch.load",
        "torch.os.getcwd",
        "_operator.attrgetter",
        "torch.ops.aten.from_file.default",
        "torch.ops.aten.save.default",
        "torch.ops.aten.add.__class__",
        "torch.ops.aten.add.t",
        "torch.ops.higher_order.with_effects",
    ],
)
def test_operators_outside_the_list(target):
    assert not is_plain_operator(target)


def test_shape_expressions():
    for plain in (
        "2*s0 + 1",
        "FloorDiv(Symbol('s7', integer=True), Integer(-2))",
        "FloatPow(ToFloat(s0), Float('0.5', precision=53))",
        "Pow(s0**2, Rational(-1, 2))",
    ):
        assert is_plain_expression(plain)
    for other in (
        "Max('print(1)', 1)",
        "Symbol('a b')",
        "s0.func",
        "print(1)",
        "1 #\n",
        "Add(*s0)",
        "(" * 999,
        "-" * 9999 + "1",
        *("9**9**9", "Pow(9, Mul(64, 64))", "1 << 2**40", "1e-99999999", "Float('1', precision=99999999)"),
    ):
        assert not is_plain_expression(other)


@pytest.mark.parametrize(
    ("damage", "match"),
    [
        (lambda e: e.pop("data/weights/weight_0"), "weight_0 is missing"),
        (lambda e: e.update({"data/weights/weight_0": b"1234"}), "damaged"),
        (lambda e: e.update({"data/weights/weight_0": b""}), "real weights"),
        (lambda e: e.update({PROGRAM: b"[" * 100_000}), "damaged"),
        (lambda e: e.update(byteorder=b"middle"), "byte order"),
        (lambda e: e[PROGRAM]["schema_version"].update(major=99), "schema version 99"),
        (lambda e: e[PROGRAM].update(range_constraints={"s0": {"min_val": "1"}}), "min_val is a str"),
        (lambda e: e.pop(PROGRAM), "no program"),
        (lambda e: e.update({"data/aotinductor/m/m.so": e.pop(PROGRAM)}), "AOTInductor"),
        (lambda e: e.update({"models/a.json": e.pop(PROGRAM), "models/b.json": {}}), "several programs"),
    ],
)
def test_damaged_archives(archive, damage, match):
    damage(archive.entries)
    assert_refused(archive.write(), match)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_damaged_zips(archive):
    whole = archive.write().read_bytes()
    with zipfile.ZipFile(archive.path, "a") as file:
        file.writestr(f"model/{PROGRAM}", "{}")
    assert_refused(archive.path, "duplicate entries", trust_code=True)
    weight = archive.entries["data/weights/weight_0"]
    archive.path.write_bytes(whole.replace(weight, weight[::-1]))
    assert_refused(archive.path, "CRC")
    archive.path.write_bytes(whole[:-100])
    assert_refused(archive.path, "truncated")


def test_only_torch_s_own_compression_is_unpacked(archive):
    archive.write(zipfile.ZIP_BZIP2)
    assert_refused(archive.path, "method that torch does not read")
    assert load_source(archive.write(zipfile.ZIP_DEFLATED)).model.state_dict


def test_limits(archive, monkeypatch):
    argument = archive.module["graph"]["nodes"][0]["inputs"][0]
    for _ in range(100):
        argument["arg"] = {"as_string_to_argument": {"a": argument["arg"]}}
    assert_refused(archive.write(), "limit of 128 levels")
    monkeypatch.setattr(reader, "MAX_JSON_BYTES", 1000)
    assert_refused(archive.path, "MiB limit")
