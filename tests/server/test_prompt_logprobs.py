"""A prompt's log-probabilities, in OpenAI's form and in vLLM's."""

import openai
import pytest
from scripted import BOS

TEXT = "Où ça?"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("count", [0, 9])
def test_an_echo_lists_the_prompt_s_logprobs_before_the_answer_s(server, local, stream, count):
    reply = server.complete(TEXT, echo=True, logprobs=2, max_tokens=count, temperature=0, stream=stream)
    choices = [each.choices[0] for each in (reply if stream else [reply])]
    tokens, scores, tops, offsets = (
        [x for each in choices for x in getattr(each.logprobs, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    own = local.generate(TEXT, raw=True, max_tokens=count, prompt_logprobs=2, logprobs=True)
    assert scores == [None, *(each.logprob for each in own.prompt_logprobs + own.logprobs)]
    assert "".join(each.text for each in choices) == TEXT + own.text
    assert (tokens[:2], tops[0], choices[-1].finish_reason) == (["<s>", "O"], None, own.finish_reason)
    assert [max(each.values()) for each in tops[1:9]] == [each.top[0][1] for each in own.prompt_logprobs]
    assert offsets[:10] == [0, 0, 1, 2, 2, 3, 4, 4, 5, 6][: len(tokens)]


def test_prompt_logprobs_for_several_prompts_of_ids(server, local):
    prompts = [[BOS, 5, 6, 7], [9]]
    reply = server.complete(prompts, max_tokens=0, extra={"prompt_logprobs": 3})
    (nothing, *entries), alone = (each.prompt_logprobs for each in reply.choices)
    assert (nothing, alone, reply.usage.completion_tokens, reply.choices[0].logprobs) == (
        None,
        [None],
        0,
        None,
    )
    assert [x[str(token)]["logprob"] for x, token in zip(entries, [5, 6, 7], strict=True)] == local.score(
        prompts[0]
    )
    assert all({each["rank"] for each in entry.values()} - {None} == {1, 2, 3} for entry in entries)
    assert server.complete("a", echo=True, max_tokens=0).choices[0].text == "a"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"prompt_logprobs": -1, "echo": True, "logprobs": 1}, "prompt_logprobs"),
        ({"prompt_logprobs": 20, "n": 16}, "send several requests"),
    ],
)
def test_what_cannot_be_scored_is_refused(server, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        server.complete("a" * 2000, extra=options)
