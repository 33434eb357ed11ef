import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scripted import (
    BOS,
    EOS,
    VOCABULARY,
    ScriptedEngine,
    compiler_module,
    ids_of,
    loading_module,
    write_artifact,
)

import specc
from specc import Model, SpeccError
from specc.runtime.artifact import open_artifact
from specc.runtime.engine.request import SamplingParams

USER = {"role": "user", "content": "Hi"}


@pytest.fixture
def engine():
    return ScriptedEngine()


@pytest.fixture
def build(tmp_path, engine):
    return lambda **kind: Model(open_artifact(write_artifact(tmp_path / "model", **kind)), engine)


@pytest.fixture
def model(build):
    return build()


def test_an_end_id_is_in_the_ids_but_not_the_text(model, engine):
    result = model.generate("Hi")
    assert (result.text, result.finish_reason) == ("Hello there.", "stop")
    assert result.token_ids == [*ids_of("Hello there."), EOS]
    assert (result.seed, result.logprobs) == (None, None)
    assert not engine.live


def test_an_ordinary_token_as_the_end_id_is_left_out_too(build):
    assert build(end_ids=(ord(" "),)).generate("Hi").text == "Hello"


def test_stats_read_as_attributes_keys_and_json(model):
    stats = model.generate("Hi").stats
    assert stats.tokens_per_round == stats["tokens_per_round"] == 4
    assert stats.rounds[0].drafted == stats["rounds"][0]["drafted"] == ids_of("ell")
    assert stats.tokens_per_second == pytest.approx(12 / stats.decode_seconds)
    assert json.loads(json.dumps(stats)) == stats
    assert not hasattr(stats, "nonsense")


@pytest.mark.parametrize(
    ("prompt", "options", "ids"),
    [
        ("Hi", {}, [BOS, *b"u:Hi;a:"]),
        ([USER], {}, [BOS, *b"u:Hi;a:"]),
        ("Hi", {"chat_template_kwargs": {"cue": "!"}}, [BOS, *b"u:Hi;!a:"]),
        ("Hi", {"raw": True}, [BOS, *b"Hi"]),
        ((5, 6), {}, [5, 6]),
        (np.array([5, 6]), {}, [5, 6]),
    ],
)
def test_each_form_of_prompt(model, engine, prompt, options, ids):
    model.generate(prompt, **options)
    assert engine.submitted[0].prompt == ids


def test_a_list_of_prompts_is_one_batch(model, engine):
    results = model.generate(["Hi", [1, 2, 3], [USER]], temperature=1)
    assert [result.stats.prompt_tokens for result in results] == [8, 3, 8]
    assert set(engine.batch_sizes) == {3}
    assert [result.seed for result in results] == [request.sampling.seed for request in engine.submitted]
    assert len({result.seed for result in results}) == 3


@pytest.mark.parametrize(
    ("options", "sampling"),
    [
        ({"repetition_penalty": 1.2, "top_k": None}, {"repetition_penalty": 1.2}),
        ({"top_p": 0.9}, {"temperature": 1.0, "top_p": 0.9}),
        ({"top_k": 10**12}, {"temperature": 1.0}),
        ({"temperature": 1e-40, "top_k": 5}, {"top_k": 5}),
        ({"logit_bias": {"7": -1, np.int64(8): 2}}, {"logit_bias": {7: -1.0, 8: 2.0}}),
    ],
)
def test_sampling_options_reach_the_engine(model, engine, options, sampling):
    model.generate("Hi", seed=9, **options)
    assert engine.submitted[0].sampling == SamplingParams(seed=9, **sampling)


@pytest.mark.parametrize("drafts", range(8))
@pytest.mark.parametrize(
    ("stop", "text", "count"), [("lo t", "Hel", 7), ("H", "", 1), ("e.", "Hello ther", 12)]
)
def test_a_stop_string_cuts_everything_at_one_place(model, engine, drafts, stop, text, count):
    stream = model.stream("Hi", stop=[stop, "ex"], logprobs=True, draft_tokens=drafts)
    assert "".join(stream) == text
    result = stream.result
    assert (result.text, result.finish_reason) == (text, "stop")
    assert result.token_ids == [entry.token_id for entry in result.logprobs] == ids_of("Hello there.")[:count]
    assert result.stats.generated_tokens == count
    assert sum(each.accepted + 1 for each in result.stats.rounds) in (count - 1, count)
    assert not engine.live


@pytest.mark.parametrize("drafts", [0, 7])
@pytest.mark.parametrize(
    ("script", "options", "text"),
    [
        ("<think>a\nb</think>\n\nc\nd", {}, "<think>a\nb</think>\n\nc"),
        ("\n<think>\n</think>c\n", {}, "\n<think>\n</think>c"),
        ("a\n</think>\nc\nd", {"chat_template_kwargs": {"cue": "<think>\n"}}, "a\n</think>\nc"),
        ("<think>a\n</thi", {}, "<think>a\n</thi"),
        ("\n<thin", {}, ""),
        ("a<think>\nb", {}, "a<think>"),
        ("<think>a\nb", {"raw": True}, "<think>a"),
        ("<think>a</think>b", {"stop": "</think>"}, "<think>a"),
    ],
)
def test_stop_strings_apply_to_a_chat_s_answer(build, engine, drafts, script, options, text):
    engine.script = [*ids_of(script), EOS]
    stream = build(template="{{ messages[0].content }}{{ cue }}").stream(
        "Hi", **{"stop": "\n", "draft_tokens": drafts} | options
    )
    assert "".join(stream) == stream.result.text == text


def test_held_text_is_released_at_the_end(model):
    assert model.generate("Hi", stop="llama", max_tokens=4).text == "Hell"


def test_stop_strings_wait_for_min_tokens(model):
    assert model.generate("Hi", stop="e", min_tokens=3).text == "Hello th"


def test_streamed_pieces_are_whole_characters(model, engine):
    engine.script = [*ids_of("한국어 😀"), EOS]
    assert list(model.stream("Hi", draft_tokens=0)) == list("한국어 😀")


@pytest.mark.parametrize("length", [100, 127])
def test_the_output_fills_the_context_and_no_more(model, engine, length):
    result = model.generate([1] * length, ignore_eos=True, min_tokens=200)
    assert (len(result.token_ids), result.finish_reason) == (128 - length, "length")
    assert engine.submitted[0].min_tokens == 128 - length


def test_closing_or_dropping_a_stream_cancels_it(model, engine):
    closed, dropped = model.stream("Hi"), model.stream("Hi")
    assert next(closed) == next(dropped) == "H"
    closed.close()
    assert len(engine.live) == 1
    del dropped
    assert not engine.live
    with pytest.raises(SpeccError, match="no result yet"):
        _ = closed.result


def test_a_stream_dropped_during_a_round_does_not_deadlock(model, engine):
    streams = [model.stream("Hi", ignore_eos=True)]
    next(streams[0])
    step = engine.step
    engine.step = lambda: streams.clear() or step()
    assert model.generate("Hi").text == "Hello there."
    assert not engine.live


def test_an_interrupted_call_frees_its_requests(model, engine):
    def interrupt():
        raise KeyboardInterrupt

    engine.step = interrupt
    with pytest.raises(KeyboardInterrupt):
        model.generate(["Hi", "Ho"])
    assert not engine.live


def test_threads_share_a_model(model, engine):
    engine.script = ids_of("x")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            texts = list(pool.map(lambda n: "".join(model.stream("Hi", max_tokens=n)), range(1, 100)))
    finally:
        sys.setswitchinterval(interval)
    assert texts == ["x" * n for n in range(1, 100)]


def test_a_closed_model_refuses_work(model, engine):
    with model:
        stream = model.stream("Hi")
        next(stream)
    model.close()
    assert engine.closed == 1
    for use in (lambda: model.generate("Hi"), lambda: next(stream)):
        with pytest.raises(SpeccError, match="closed"):
            use()


def test_without_a_tokenizer_there_are_only_ids(build):
    stream = build(tokenizer=False).stream([1], max_tokens=3)
    assert "".join(stream) == "72,101,108"
    assert stream.result.text is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "did you mean temperature"),
        ({"beams": None}, "the options are"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": "1"}, "temperature must be"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"min_p": 1.5}, "min_p must be"),
        ({"top_k": 1.5}, "top_k must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"presence_penalty": float("inf")}, "presence_penalty must be"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"max_tokens": True}, "max_tokens must be"),
        ({"max_tokens": 2, "min_tokens": 3}, "must not exceed"),
        ({"seed": 2**64}, "seed must be"),
        ({"logit_bias": [1]}, "a mapping"),
        ({"logit_bias": {VOCABULARY: 1}}, "from 0 to 263"),
        ({"logit_bias": {1: float("nan")}}, r"logit_bias\[1\]"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "the limit is 1024"),
        ({"stop": ""}, "stop must be"),
        ({"stop": ["a"] * 65}, "up to 64"),
        ({"ignore_eos": "no"}, "True or False"),
        ({"top_logprobs": 21}, "from 0 to 20"),
        ({"top_logprobs": 2, "logprobs": False}, "cannot be combined"),
        ({"draft_tokens": 8}, "at most 7"),
        ({"draft_tokens": "many"}, '"auto" or'),
        ({"chat_template_kwargs": [1]}, "a mapping"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"chat_template_kwargs": {"cue": 1}, "raw": True}, "no chat template is in use"),
    ],
)
def test_a_bad_option_is_refused(model, options, message):
    with pytest.raises(SpeccError, match=message):
        model.stream("Hi", **options)


@pytest.mark.parametrize(
    ("kind", "prompt", "options", "message"),
    [
        ({}, "", {}, "prompt is empty"),
        ({}, [], {}, "prompt is empty"),
        ({}, [1] * 128, {}, "too long: its 128 tokens"),
        ({}, [1, VOCABULARY], {}, "token id in the prompt"),
        ({}, [1, -1], {}, "token id in the prompt"),
        ({}, [1.0], {}, "token id in the prompt"),
        ({}, b"Hi", {}, "not bytes"),
        ({}, USER, {}, "not dict"),
        ({}, "caf\udce9", {}, "not valid Unicode"),
        ({}, ["Hi", ""], {}, "prompt 2 of 2: the prompt is empty"),
        ({}, [USER, {"role": "user"}], {}, "message 2 must"),
        ({}, [USER], {"raw": True}, "drop raw"),
        ({"template": None}, [USER], {}, "no chat template"),
        ({"tokenizer": False}, "Hi", {}, "no tokenizer"),
        ({"tokenizer": False}, [1], {"stop": "x"}, "need a tokenizer"),
    ],
)
def test_a_bad_prompt_never_reaches_the_engine(build, engine, kind, prompt, options, message):
    with pytest.raises(SpeccError, match=message):
        build(**kind).generate(prompt, **options)
    assert not engine.submitted


def test_a_stream_takes_one_prompt(model):
    with pytest.raises(SpeccError, match="one prompt"):
        model.stream(["Hi", "Ho"])


def test_a_temporary_artifact_lives_as_long_as_its_model(monkeypatch, engine):
    calls = []
    monkeypatch.setitem(sys.modules, "specc.compiler.pipeline", compiler_module(calls))
    monkeypatch.setitem(sys.modules, "specc.runtime.loading", loading_module(engine))
    model = specc.compile(object(), context=64, threads=2)
    assert (calls[0].draft, calls[0].settings.context, engine.threads) == (None, 64, 2)
    folder = model.artifact.path
    assert folder.exists()
    del model
    gc.collect()
    assert not folder.parent.exists()
    assert engine.closed == 1


def test_a_result_records_the_template_s_switches(model):
    assert model.generate("Hi").to_json()["chat_template_kwargs"] == {}
    switches = {"enable_thinking": False}
    assert model.generate("Hi", chat_template_kwargs=switches).to_json()["chat_template_kwargs"] == switches
