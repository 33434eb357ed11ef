"""A tiny model that speaks bytes, and `specc serve` as a process of its own."""

import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai
import torch
import transformers
from kit import tiny
from prometheus_client.parser import text_string_to_metric_families
from scripted import BOS, EOS, VOCABULARY, byte_tokenizer
from tokenizers import AddedToken

import specc
from specc.runtime.text.markup import MARKERS

THINK, THOUGHT, CALL = EOS + 1, EOS + 2, EOS + 3
CONTEXT = 4096
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.items() | list }}{% endfor %};{% endfor %}"
    "assistant:{% if enable_thinking %}<think>\n{% endif %}"
)
HELLO = [{"role": "user", "content": "Hello"}]


def write_artifact(path, nan_token=None):
    backend = byte_tokenizer()
    backend.add_tokens([AddedToken(each, special="tool" in each) for each in MARKERS])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
    target, drafter = (tiny(bos_token_id=BOS, eos_token_id=EOS, **sizes) for _ in range(2))
    target.generation_config.top_k = 2  # which is not to be used unless that is asked for
    with torch.no_grad():
        for parameter in drafter.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
        if nan_token is not None:
            target.model.embed_tokens.weight[nan_token] = torch.nan
    tokenizer.save_pretrained(folder := path.with_name("tokenizer"))
    specc.compile(target, drafter, path, tokenizer=folder, context=CONTEXT).close()
    return path


@dataclass
class Running:
    process: subprocess.Popen
    url: str
    client: openai.OpenAI
    http: httpx.Client
    lines: list[str]

    @property
    def log(self):
        return "".join(self.lines)

    def chat(self, messages=HELLO, extra=None, **options):
        options = {"model": "tiny", "max_tokens": 40, "seed": 1} | options
        return self.client.chat.completions.create(messages=messages, extra_body=extra, **options)

    def complete(self, prompt="Hello", extra=None, **options):
        options = {"model": "tiny", "max_tokens": 40, "seed": 1} | options
        return self.client.completions.create(prompt=prompt, extra_body=extra, **options)

    def endless(self, n=16):
        return self.complete(max_tokens=CONTEXT, n=n, stream=True, extra={"ignore_eos": True})

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        found = [x.value for family in families for x in family.samples if x.name == f"specc:{name}"]
        assert found, name
        return sum(found)


def eventually(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def serving(artifact, *flags, key="none", start=("-m", "specc"), status=0):
    command = [sys.executable, *start, "serve", artifact, "--port", "0", "--threads", "1", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        lines = []
        reader = threading.Thread(target=lambda: lines.extend(process.stderr))  # a full pipe would stall it
        try:
            said = ""
            while not (found := re.search(r"Serving .* at (\S+)/v1", said)):
                said += (line := process.stderr.readline())
                assert line, said
            reader.start()
            headers = {"Authorization": f"Bearer {key}"}
            with (
                httpx.Client(base_url=found[1], headers=headers, timeout=120, trust_env=False) as http,
                openai.OpenAI(base_url=f"{found[1]}/v1", api_key=key, max_retries=0, timeout=120) as client,
            ):
                yield (running := Running(process, found[1], client, http, lines))
        finally:
            process.terminate()
            if reader.ident:
                reader.join()
    assert process.returncode == status and "Traceback" not in running.log, running.log
