"""Trains a small hybrid with an MTP head on SmolLM2's text, and measures whether its drafts pay.

Each of the three steps resumes where it stopped. The checkpoint has Qwen3.5's layers and tensor names.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from report import print_table, ratios, spread

import specc
from specc.tools.prompts import read_prompts

WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY, HIDDEN, PATTERN = 1024, 192, ["linear_attention"] * 3 + ["full_attention"]
BATCH, LENGTH, DEPTH, HELD_OUT, PROMPT_TOKENS = 4, 128, 2, 12, 12


def texts_in(folder: Path) -> list[str]:
    path = folder / "texts.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def write(arguments: argparse.Namespace) -> None:
    prompts, stop = [each.prompt for each in read_prompts(arguments.prompts)], time.time() + arguments.seconds
    with specc.compile(
        WRITER, output=arguments.output / "writer.specc", weights="int8", context=1024
    ) as model:
        while time.time() < stop and (batch := prompts[(done := len(texts_in(arguments.output))) :][:32]):
            results = model.generate(batch, max_tokens=160, temperature=0.5, seed=done, draft_tokens=0)
            with (arguments.output / "texts.jsonl").open("a") as file:
                file.writelines(json.dumps(each.text) + "\n" for each in results)
    print(f"{len(texts_in(arguments.output))} answers.")


def tokenizer_for(texts: list[str], path: Path) -> Any:
    """SmolLM2's own would make the head most of the model."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer

    if not path.exists():
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(texts, VOCABULARY, show_progress=False)
        tokenizer.save(str(path))
    return Tokenizer.from_file(str(path))


def modules() -> Any:
    import transformers
    from torch import nn
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

    def config(layer_types: list[str]) -> Any:
        sizes: dict[str, Any] = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": 512}
        sizes |= {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 64}
        sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        sizes |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "max_position_embeddings": 512}
        sizes |= {
            "num_hidden_layers": len(layer_types),
            "layer_types": layer_types,
            "mtp_num_hidden_layers": 1,
        }
        return transformers.Qwen3_5TextConfig(**sizes)

    head: Any = transformers.Qwen3_5TextModel(config(PATTERN[-1:]))
    head.embed_tokens, head.fc = None, nn.Linear(2 * HIDDEN, HIDDEN, bias=False)
    head.pre_fc_norm_embedding, head.pre_fc_norm_hidden = Qwen3_5RMSNorm(HIDDEN), Qwen3_5RMSNorm(HIDDEN)
    return nn.ModuleDict({"target": transformers.Qwen3_5ForCausalLM(config(PATTERN * 2)), "mtp": head})


def losses(both: Any, tokens: Any) -> list[Any]:
    """The target's on the text, then the head's on the target's distribution at each depth."""
    import torch
    from torch.nn.functional import cross_entropy

    target, head = both.target, both.mtp
    states = target.model(tokens[:, :-1], use_cache=False).last_hidden_state
    logits = target.lm_head(states)
    found = [cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())]
    for depth in range(1, DEPTH + 1):
        embeddings = head.pre_fc_norm_embedding(target.model.embed_tokens(tokens[:, depth:-1]))
        joined = head.fc(torch.cat([embeddings, head.pre_fc_norm_hidden(states[:, :-1])], -1))
        states = head(inputs_embeds=joined, use_cache=False).last_hidden_state
        wanted = logits[:, depth:].detach().softmax(-1)
        found.append(cross_entropy(target.lm_head(states).flatten(0, 1), wanted.flatten(0, 1)))
    return found


def train(arguments: argparse.Namespace) -> None:
    import torch
    from safetensors.torch import save_file

    stop, folder, state = (
        time.time() + arguments.seconds,
        arguments.output / "model",
        arguments.output / "run.pt",
    )
    folder.mkdir(exist_ok=True)
    texts = texts_in(arguments.output)
    tokenizer = tokenizer_for(texts[HELD_OUT:], folder / "tokenizer.json")
    held_out, text = (
        torch.tensor(tokenizer.encode("\n\n".join(each)).ids) for each in (texts[:HELD_OUT], texts[HELD_OUT:])
    )
    torch.manual_seed(0)
    both, step = modules(), 0
    optimizer = torch.optim.AdamW(both.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    if state.exists():
        step, weights, moments = torch.load(state)
        both.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    while step < arguments.steps and time.time() < stop:
        step += 1
        optimizer.param_groups[0]["lr"] = 2e-3 * min(step / 30, 1, 2 * (1 - (step - 1) / arguments.steps))
        starts = torch.randint(len(text) - LENGTH, (BATCH, 1), generator=torch.Generator().manual_seed(step))
        own, *heads = losses(both, text[starts + torch.arange(LENGTH + 1)])
        (own + sum(heads) / DEPTH).backward()
        torch.nn.utils.clip_grad_norm_(both.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    torch.save((step, both.state_dict(), optimizer.state_dict()), state)
    both.target.config.save_pretrained(folder)
    save_file(
        {key.removeprefix("target."): x for key, x in both.state_dict().items()}, folder / "model.safetensors"
    )
    with torch.no_grad():
        loss = losses(both, held_out.unfold(0, LENGTH + 1, LENGTH))[0]
    print(f"Step {step} of {arguments.steps}, on {len(text):,} tokens of text. Held-out loss: {loss:.2f}.")


def measure(arguments: argparse.Namespace) -> None:
    """Continues the openings of held-out answers. The ways of decoding take turns by prompt."""
    folder = arguments.output
    mtp, ngram = (
        specc.compile(folder / "model", each, folder / f"{each}.specc") for each in ("mtp", "ngram")
    )
    ways: dict[str, Any] = {"plain": (mtp, 0), "ngram, auto": (ngram, "auto")}
    ways |= {f"mtp, {count}": (mtp, count) for count in (1, 3, "auto")}
    prompts = [mtp.encode(text)[:PROMPT_TOKENS] for text in texts_in(folder)[:HELD_OUT]]
    for model, drafts in ways.values():
        model._engine.freeze_table()
        model.generate(prompts[0], max_tokens=64, draft_tokens=drafts)
    for temperature in (0.0, 0.7):
        runs: dict[str, list[specc.Result]] = {name: [] for name in ways}
        for seed, prompt in enumerate(prompts):
            for name, (model, drafts) in ways.items():
                options = {
                    "max_tokens": 100,
                    "temperature": temperature,
                    "seed": seed,
                    "draft_tokens": drafts,
                }
                runs[name].append(model.generate(prompt, **options))
        plain = runs.pop("plain")
        rate = sum(len(x.token_ids) - 1 for x in plain) / sum(x.stats.decode_seconds for x in plain)
        print(f"Temperature {temperature}. Plain decoding: {rate:.0f} tokens/s.\n")
        header = ["", "First drafts accepted", "Tokens a round", "Speed-up, by prompt", "Same ids"]
        print_table(header, [[name, *figures(own, plain)] for name, own in runs.items()])


def figures(own: list[specc.Result], plain: list[specc.Result]) -> list[str]:
    rounds = [each for result in own for each in result.stats.rounds]
    drafting = [each for each in rounds if each.drafted]
    return [
        f"{sum(each.accepted > 0 for each in drafting) / max(len(drafting), 1):.0%}",
        f"{sum(len(each.token_ids) - 1 for each in own) / len(rounds):.2f}",
        spread(ratios(*([each.stats.decode_seconds for each in side] for side in (plain, own)))),
        f"{sum(x.token_ids == y.token_ids for x, y in zip(own, plain, strict=True))} of {len(own)}",
    ]


def main() -> None:
    steps = {each.__name__: each for each in (write, train, measure)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("-o", "--output", type=Path, required=True, help="for the text, model and artifacts")
    parser.add_argument("--prompts", type=Path, help="for `write`: what SmolLM2 answers")
    parser.add_argument("--seconds", type=float, default=150, help="for this call of `write` or `train`")
    parser.add_argument("--steps", type=int, default=600, help="of training, over all calls")
    arguments = parser.parse_args()
    if arguments.step == "write" and arguments.prompts is None:
        parser.error("`write` needs --prompts")
    arguments.output.mkdir(parents=True, exist_ok=True)
    steps[arguments.step](arguments)


if __name__ == "__main__":
    main()
