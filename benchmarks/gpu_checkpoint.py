"""A real checkpoint on a GPU: `bench`, `serve` under load, and `compare`."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from report import print_table
from servers import running
from serving_speed import rate

from specc.tools.prompts import read_prompts

SPECC = [sys.executable, "-m", "specc"]
PROMPTS = Path(__file__).parents[1] / "examples" / "prompts.jsonl"


def specc(*words: object) -> str:
    return subprocess.run([*SPECC, *map(str, words)], stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a Hub id that has been downloaded")
    parser.add_argument("draft")
    parser.add_argument("results", type=Path, help="for bench.json and the report of compare")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32, 128])
    parser.add_argument("--max-tokens", type=int, default=128)
    given = parser.parse_args()
    models = given.model, "--draft", given.draft, "--device", given.device
    texts = "--prompts", PROMPTS, "--max-tokens", given.max_tokens
    given.results.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder:
        specc("compile", *models, "-o", artifact := Path(folder, "artifact"))
        (given.results / "bench.json").write_text(text := specc("bench", artifact, *texts, "--json"))
        report = json.loads(text)
        if not all(each["identical"] for each in report["runs"]):
            raise SystemExit(f"speculation changed an output; see {given.results / 'bench.json'}")
        print(f"Speculation gives plain decoding's ids, at {report['speedup']:.2f} times its speed.\n")

        prompts, table = [x.prompt for x in read_prompts(PROMPTS) if isinstance(x.prompt, str)], []
        with running([*SPECC, "serve", artifact, "--no-prefix-cache"]) as url:
            for clients in given.clients:
                load = {"max_tokens": given.max_tokens}, (prompts * 2 * clients)[: 2 * clients], clients
                rate(url, *load)  # captures the graphs
                table.append([clients, f"{rate(url, *load):.0f}"])
        print_table(["Streaming clients", "Tokens/s"], table)
    print(specc("compare", *models, *texts, "--limit", 3, "--budget", 0, "-o", given.results / "compare"))


if __name__ == "__main__":
    main()
