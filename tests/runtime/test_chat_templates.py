import pytest
from scripted import byte_tokenizer

from specc.runtime.errors import SpeccError
from specc.runtime.text.chat_template import ChatTemplate

MESSAGES = [
    {"role": "system", "content": "skipped"},
    {"role": "user", "content": "Is 1 < 2, José?"},
    {"role": "assistant", "content": "Yes."},
]
EVERY_FEATURE = """{{ bos_token }}{{ strftime_now("%%") }}{{ pad_token }}
{% for message in messages %}
    {% if message.role == "system" %}
        {% continue %}
    {% elif message.role == "assistant" %}
        {% generation %}
{{ message | tojson(indent=1) }}
        {% endgeneration %}
    {% else %}
{{ message | tojson }}
    {% endif %}
{% endfor %}
{% if tools is none and add_generation_prompt and not enable_thinking %}<answer>{% endif %}
"""


def test_a_template_renders_as_in_transformers():
    from transformers import PreTrainedTokenizerFast

    reference = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), bos_token="<s>")
    expected = reference.apply_chat_template(
        MESSAGES,
        chat_template=EVERY_FEATURE,
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    template = ChatTemplate(EVERY_FEATURE, {"bos_token": "<s>", "pad_token": None})
    assert template.render(MESSAGES, {"enable_thinking": False}) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must\nalternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_failing_template_is_one_line(source, message):
    with pytest.raises(SpeccError, match=f"chat template failed: .*{message}"):
        ChatTemplate(source, {}).render(MESSAGES, {})
