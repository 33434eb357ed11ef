"""OpenAI's Agents SDK, with its default model and settings, in a tool loop against `specc serve`.

Its defaults sample at temperature 1, so it runs several times. It fails unless some run calls the tool and
answers with the result.
"""

import argparse
import os
import sys
from pathlib import Path

import agents
from agents.models import get_default_model
from report import print_table
from servers import running

QUESTION, DEGREES = "What is the temperature in Oslo right now?", "23"


def attempt() -> list[object]:
    cities = []

    @agents.function_tool
    def get_temperature(city: str) -> str:
        """The current temperature in a city."""
        cities.append(city)
        return f"{DEGREES} degrees Celsius"

    agent = agents.Agent("Helper", instructions="You are a helpful assistant.", tools=[get_temperature])
    try:
        answer = agents.Runner.run_sync(agent, QUESTION).final_output
    except agents.MaxTurnsExceeded:
        return [False, len(cities), "(too many turns)"]
    return [bool(cities) and DEGREES in answer, len(cities), " ".join(answer.split())[:80]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--runs", type=int, default=4)
    given, flags = parser.parse_known_args()
    agents.set_tracing_disabled(True)  # or it sends each run to OpenAI
    serve = [sys.executable, "-m", "specc", "serve", given.artifact, "--name", get_default_model(), *flags]
    with running(serve) as url:
        os.environ.update(OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_KEY="none", no_proxy="127.0.0.1")
        rows = [attempt() for _ in range(given.runs)]
    print_table(["Completed", "Calls", "Answer"], rows)
    if not any(row[0] for row in rows):
        raise SystemExit("no run completed the loop")


if __name__ == "__main__":
    main()
