"""Streams one answer from an artifact, then samples a batch: python examples/generate.py ARTIFACT"""

import sys

import specc

with specc.load(sys.argv[1]) as model:
    stream = model.stream("Why is the sky blue?", max_tokens=48)
    for piece in stream:
        print(piece, end="", flush=True)
    stats = stream.result.stats
    print(f"\n{stats.tokens_per_second:.1f} tokens/s, {stats.tokens_per_round:.2f} a round")

    for result in model.generate(["Name a river.", "Name a hill."], max_tokens=16, temperature=0.8, seed=1):
        print(result.text)
