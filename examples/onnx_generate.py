"""Speculative decoding with ONNX Runtime, and no specc or torch:

specc compile HuggingFaceTB/SmolLM2-135M-Instruct --draft examples/smollm2-135m-peagle \
    --context 512 --emit onnx -o smol
python examples/onnx_generate.py smol "The three primary colours are"
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

folder, prompt = Path(sys.argv[1]), sys.argv[2]
interface = json.loads((folder / "interface.json").read_text())
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
sessions = {name: onnxruntime.InferenceSession(folder / f"{name}.onnx") for name in ("prefill", "round")}
state = {name: np.zeros(each["shape"], each["dtype"]) for name, each in interface["state"].items()}
greedy = {"temperature": np.zeros(1, np.float32), "seed": np.zeros(2, np.int64)}


def call(name, **inputs):
    arrays = {key: np.array(value, np.int64) for key, value in inputs.items()}
    committed, count, *new_state = sessions[name].run(None, arrays | greedy | state)
    state.update(zip(state, new_state, strict=True))
    return committed[: count[0]].tolist()


ids, size = tokenizer.encode(prompt).ids, interface["chunk"]
limit = min(64, interface["context"] - len(ids))
if not ids or limit < 1:
    sys.exit(f"give a prompt of 1 to {interface['context'] - 1} tokens")
for start in range(0, len(ids), size):
    chunk, following = ids[start : start + size], ids[start + size :][:1] or [-1]
    padded = chunk + [0] * (size - len(chunk))
    answer = call("prefill", tokens=padded, length=[len(chunk)], next_token=following)

rounds, ends = 0, set(interface["end_ids"])
while len(answer) < limit and not ends & set(answer):
    answer += call("round")
    rounds += 1
answer = answer[: next((i for i, token in enumerate(answer[:limit]) if token in ends), limit)]
print(tokenizer.decode(ids + answer).removeprefix(tokenizer.decode(ids)))  # alone, it could lose a space
print(f"[{len(answer)} tokens in {rounds} rounds]", file=sys.stderr)
