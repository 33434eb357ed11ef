import pytest
from scripted import byte_tokenizer

from specc.runtime.errors import SpeccError
from specc.runtime.text import chat_template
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
        ("{{ [messages][0].pop() }}", "unsafe"),
    ],
)
def test_a_failing_template_is_one_line(source, message):
    with pytest.raises(SpeccError, match=f"chat template failed: .*{message}"):
        ChatTemplate(source, {}).render(MESSAGES, {})


def test_a_word_in_a_template_s_text_is_no_variable():
    template = ChatTemplate("effort {% if verbosity %}x{% endif %}", {})
    assert template.reads("verbosity") and not template.reads("effort")


def test_a_template_may_change_its_own_list_which_starts_afresh_each_time():
    template = ChatTemplate("{% set ids = [1] %}{% set _ = ids.append(2) %}{{ ids.pop(0) }}{{ ids }}", {})
    assert template.render(MESSAGES, {}) == template.render(MESSAGES, {}) == "1[2]"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}", "over 11 steps"),
        ("{% macro f() %}{% for a in range(12) %}{% endfor %}{% endmacro %}{{ f() }}", "over 11 steps"),
        ("{% for a in messages %}{{ eos_token }}{% endfor %}", "over 11 characters"),
    ],
)
def test_a_render_is_bounded(monkeypatch, source, message):
    monkeypatch.setattr(chat_template, "MAX_LOOP_STEPS", 11)
    monkeypatch.setattr(chat_template, "MAX_CHARACTERS", 11)
    template = ChatTemplate(source, {"eos_token": "</s>"})
    with pytest.raises(SpeccError, match=message):
        template.render(MESSAGES, {})


def test_loops_are_counted_afresh_and_keep_their_helpers(monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_LOOP_STEPS", 3)
    source = "{% for m in messages[1:] %}{{ loop.revindex }}{{ loop.last }}{% endfor %}"
    source += "{% for m in a %}{% else %}!{% endfor %}"
    template = ChatTemplate(source, {})
    assert template.render(MESSAGES, {}) == template.render(MESSAGES, {}) == "2False1True!"
