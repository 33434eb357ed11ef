"""`specc` over an engine that plays an agent: it thinks if it may, calls any tool once, and then answers.

A prompt that says "Repeat" gets itself back, so that a test can see what the template wrote.
"""

import json
import sys
import types

from scripted import EOS, MANIFEST, ScriptedEngine, loading_module, main

TEMPLATE = (
    "{% if tools %}tools:{{ tools | tojson }}\n{% endif %}"
    "{% if reasoning_effort %}effort:{{ reasoning_effort }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}:"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}assistant:{% if enable_thinking %}<think>\n{% endif %}"
    "{% endif %}"
)
THOUGHT, ANSWER, CITIES = "Let me see.", "It is 21 °C. Enjoy!", ["Zürich", "Oslo"]


class Agent(ScriptedEngine):
    rounds = types.SimpleNamespace(max_sequences=MANIFEST.options.max_sequences, executor=None)

    def know_costs(self):
        pass

    def submit(self, request):
        prompt = bytes(each if each < 256 else ord(";") for each in request.prompt).decode()
        calls = [
            json.dumps({"name": "weather", "arguments": {"city": x}}, ensure_ascii=False) for x in CITIES
        ]
        if "Repeat" in prompt:
            text = prompt.replace("<", "[").replace("\n", "")
        elif "Settings" in prompt:
            text = json.dumps(vars(request.sampling) | {"max_tokens": request.max_tokens})
        elif prompt.startswith("tools:") and ";tool:" not in prompt:
            text = "Looking." + "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in calls)
        else:
            text = ANSWER
        self.script = (*(f"{THOUGHT}</think>\n\n" * prompt.endswith("<think>\n") + text).encode(), EOS)
        super().submit(request)


if __name__ == "__main__":
    sys.modules["specc.runtime.loading"] = loading_module(Agent())
    sys.exit(main())
