"""Inputs for `limits.py`. A function prepares one in the current folder, and returns the call to measure."""

import asyncio
import io
import json
import os
import shutil
import struct
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
import torch
import transformers
from starlette.requests import Request

import specc
from specc.cli.piped import with_piped_text
from specc.frontend.sources.archive import load_archive
from specc.frontend.sources.gguf.container import read_container
from specc.runtime.artifact import PLAN_FILE, open_artifact, seal
from specc.runtime.artifact.chat_format import ChatFormat
from specc.runtime.engine.generation import Generation
from specc.runtime.options import Limits, parse_options
from specc.runtime.server.bodies import BodyReader, parse_json
from specc.runtime.server.jobs import JobMaker
from specc.runtime.server.protocols.chat import Chat
from specc.runtime.server.protocols.completions import Completion
from specc.runtime.server.protocols.tokens import TokenCounter, TokenizeBody
from specc.runtime.server.schema import validated
from specc.runtime.text.chat_template import ChatTemplate
from specc.runtime.text.markup import NAMED_FORMATS
from specc.runtime.text.parsing import AnswerStart, Parser
from specc.runtime.text.prompt_encoder import PromptEncoder
from specc.runtime.text.tokenizer import Tokenizer
from specc.tools.prompts import read_prompts

Call = Callable[[], object]
CONTEXT = 1 << 20
LIMITS = Limits(2048, CONTEXT, max_draft_tokens=7, max_tree_tokens=15, end_ids=(256,), has_tokenizer=True)
TEMPLATE = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.tool_calls }}</s>{% endfor %}"
HELLO = [{"role": "user", "content": "Hi"}]


@cache
def tokenizer() -> Tokenizer:
    """A token is a byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["</s>"])
    return Tokenizer(backend)


def body(data: bytes, template: str = TEMPLATE, context: int = CONTEXT) -> Call:
    """All that the server does with it before the engine."""
    encoder = PromptEncoder(tokenizer(), ChatTemplate(template, {}), replace(LIMITS, context=context))
    maker = JobMaker(encoder, None)

    def prepare(text: bytearray) -> object:
        given = parse_json(text, context=context)
        return maker.job(validated(Chat if "messages" in given else Completion, given).query())

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": data}

    return lambda: asyncio.run(BodyReader().read(Request({"type": "http", "headers": []}, receive), prepare))


def chat(template: str = TEMPLATE, **keys: Any) -> Call:
    return body(json.dumps({"messages": HELLO} | keys).encode(), template)


def completion(prompt: Any = "Hi", context: int = CONTEXT, **keys: Any) -> Call:
    return body(json.dumps({"prompt": prompt} | keys).encode(), context=context)


def arguments(brackets: int) -> Call:
    """Of sixteen calls, each of which is JSON in a string."""
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * (brackets // 32)})}}
    return chat(messages=[{"role": "assistant", "tool_calls": [call] * 16}])


def piped(characters: int) -> Call:
    return mock.patch("sys.stdin", io.StringIO("a" * characters))(lambda: with_piped_text("-", 1 << 17))


def tokenized(characters: int) -> Call:
    counter = TokenCounter(PromptEncoder(tokenizer(), None, replace(LIMITS, context=4096)), None)
    return partial(counter.tokenize, TokenizeBody(prompt="a " * (characters // 2)))


def schema(value: Any) -> Call:
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": value}})


def references(count: int) -> Call:
    chain = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(count)}
    return schema({"$ref": "#/$defs/a0", "$defs": chain | {f"a{count}": {"type": "null"}}})


def output(text: str, tool_format: str = "hermes", **options: Any) -> Call:
    """Streamed, in rounds of four tokens."""
    ids = tokenizer().encode(text, add_special_tokens=False)

    def stream() -> None:
        parsed = parse_options(options, LIMITS)
        chat = AnswerStart(ChatFormat(calls=NAMED_FORMATS[tool_format]))
        request, parser = parsed.request([0], CONTEXT), Parser(chat, [{"name": "f"}])
        (generation := Generation(request, tokenizer(), parsed, chat)).is_streamed = True
        taken = 0
        for start in range(0, len(ids), 4):
            request.token_ids += ids[start : start + 4]
            generation.catch_up()
            parser.push("".join(generation.pieces[taken:]))
            taken = len(generation.pieces)
        parser.push("", is_last=True)

    return stream


def file(name: str, text: str, size: int = 0) -> Path:
    """With a hole after the text, up to `size`."""
    (path := Path(name)).write_bytes(text.encode())
    os.truncate(path, size or path.stat().st_size)
    return path


def prompts(suffix: str, text: str, size: int = 0) -> Call:
    return partial(read_prompts, file(f"prompts.{suffix}", text, size))


def gguf(tokens: int = 0, text_bytes: int = 0, tensors: int = 0) -> Call:
    """Two keys, which are a list of tokens and a text. Tensors have 8 floats."""
    with (path := Path("model.gguf")).open("wb") as out:
        out.write(struct.pack("<4sIQQ", b"GGUF", 3, tensors, 2))
        out.write(struct.pack("<QcIIQ", 1, b"a", 9, 8, tokens) + struct.pack("<Q5s", 5, b"token") * tokens)
        out.write(struct.pack("<QcIQ", 1, b"b", 8, text_bytes))
        out.seek(text_bytes, os.SEEK_CUR)
        out.writelines(struct.pack("<Q8sIQIQ", 8, b"%08d" % n, 1, 8, 0, 32 * n) for n in range(tensors))
        out.truncate(out.tell() + 32 * (tensors + 1))
    return partial(read_container, path)


@cache
def exported() -> dict[str, bytes]:
    module, shapes = torch.nn.Embedding(4, 2), ({0: torch.export.Dim("length", max=64)},)
    program = torch.export.export(module, (torch.zeros(3).long(),), dynamic_shapes=shapes)
    torch.export.save(program, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as zipped:
        return {name.partition("/")[2]: zipped.read(name) for name in zipped.namelist()}


def archive(nodes: int = 0, nesting: int = 0, shape: str = "", json_bytes: int = 0, zeros: int = 0) -> Call:
    program, entries = json.loads(exported()["models/model.json"]), dict(exported())
    graph = program["graph_module"]["graph"]
    (node,), values = graph["nodes"], graph["tensor_values"]
    for name in map("copy{}".format, range(nodes)):
        graph["nodes"].append(node | {"name": name, "outputs": [{"as_tensor": {"name": name}}]})
        values[name] = values["embedding"]
    for _ in range(nesting):
        node["inputs"][0]["arg"] = {"as_string_to_argument": {"a": node["inputs"][0]["arg"]}}
    values["embedding"]["sizes"][0]["as_expr"]["expr_str"] += shape
    entries["models/model.json"] = json.dumps(program).encode()
    entries["data/weights/weight_0"] += bytes(zeros)
    with zipfile.ZipFile("model.pt2", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
        for name, data in entries.items():
            zipped.writestr(f"model/{name}", data)
        zipped.getinfo("model/models/model.json").file_size = json_bytes or len(entries["models/model.json"])
    return partial(load_archive, Path("model.pt2"), trust_code=False)


def tiny_model() -> torch.nn.Module:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).eval()


@cache
def tiny_artifact() -> Path:
    specc.compile(tiny_model(), output="tiny", threads=1).close()
    return Path("tiny").resolve()


def batch(count: int, tokens: int = 4) -> Call:
    model = specc.load(tiny_artifact(), threads=1)
    model.generate([1], max_tokens=2)  # which measures what rounds cost
    return partial(model.generate, [[1, i % 64] for i in range(count)], max_tokens=tokens, ignore_eos=True)


def launches(count: int) -> Call:
    artifact = open_artifact(tiny_artifact())
    plan = json.loads((artifact.path / PLAN_FILE).read_bytes())
    plan["entries"]["unused"] = plan["entries"]["round"][:1] * count
    folder = shutil.copytree(artifact.path, Path(f"launches-{count}"))
    (folder / PLAN_FILE).write_text(json.dumps(plan))
    seal(folder, artifact.metadata)
    return partial(open_artifact, folder)


def manifest(size: int) -> Call:
    return partial(open_artifact, file("manifest.json", '{"format": "specc-artifact"}', size).parent)
