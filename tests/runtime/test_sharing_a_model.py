"""What one caller does to a Model, and what the others then see."""

import contextlib
import copy
import os
import pickle
import signal
import sys
import threading

import pytest
from kit import tokens
from scripted import EOS, ScriptedEngine, ids_of, write_artifact

from specc import Model, SpeccError
from specc.runtime.artifact import open_artifact
from specc.runtime.engine.generation import Generation

SAMPLED = {"max_tokens": 12, "temperature": 1, "seed": 5, "logprobs": True, "draft_tokens": 2}


@pytest.fixture
def engine():
    return ScriptedEngine()


@pytest.fixture
def model(tmp_path, engine):
    return Model(open_artifact(write_artifact(tmp_path / "model")), engine)


def is_interrupted(call, line):
    """Raises KeyboardInterrupt before the call's nth line of the runtime, if it has so many."""
    left = line

    def trace(frame, event, _):
        nonlocal left
        # Python never handles a signal between a `with` block's last line and its lock's release.
        is_safe = frame.f_code.co_name == "_change" or "/runtime/" not in frame.f_code.co_filename
        if event == "line" and (left := left - 1) < 0:
            raise KeyboardInterrupt
        return None if is_safe else trace

    before = sys.gettrace()
    sys.settrace(trace)
    with contextlib.suppress(KeyboardInterrupt):
        call()
    sys.settrace(before)
    return left < 0


def test_ctrl_c_at_any_line_leaves_another_stream_s_text_alone(model, engine):
    engine.script, line, was_interrupted = [*ids_of("a한b😀cd!"), EOS], 0, True
    while was_interrupted:
        stream = model.stream("Hi", stop=["b😀x", "d!"], draft_tokens=2)
        first = next(stream)
        was_interrupted = is_interrupted(lambda: model.generate([1], max_tokens=14), line := line + 7)
        assert first + "".join(stream) == stream.result.text == "a한b😀c"
        assert stream.result.token_ids == engine.script[:-1]
    assert line > 300


def test_ctrl_c_in_the_engine_leaks_no_page(half_right):
    expected, engine, line = half_right.generate(tokens(40), **SAMPLED).token_ids, half_right._engine, 0
    while is_interrupted(lambda: half_right.generate(tokens(70), max_tokens=2, draft_tokens=2), line):
        line += 11
        assert half_right.generate(tokens(40), **SAMPLED | {"max_tokens": 2}).token_ids == expected[:2]
        engine.check_integrity()
        assert engine.state.free_positions == engine.state.max_positions
    assert line > 300


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_in_the_middle_of_a_round_can_generate(half_right, monkeypatch):
    expected = half_right.generate(tokens(20), **SAMPLED).token_ids
    run, paused, forked, results = half_right._engine.rounds.run, threading.Event(), threading.Event(), []

    def run_and_pause(blocks):
        outcomes = run(blocks)
        if not paused.is_set():
            paused.set()
            forked.wait()
        return outcomes

    monkeypatch.setattr(half_right._engine.rounds, "run", run_and_pause)
    thread = threading.Thread(target=lambda: results.append(half_right.generate(tokens(20), **SAMPLED)))
    thread.start()
    paused.wait()
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            status = half_right.generate(tokens(20), **SAMPLED).token_ids != expected or bool(
                half_right._live
            )
        finally:
            os._exit(status)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0 and results[0].token_ids == expected


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_pickling_is_refused_with_a_way_out(model, duplicate):
    with pytest.raises(SpeccError, match=r"call specc\.load"):
        duplicate(model)
    result = copy.copy(model).generate("Hi")
    assert pickle.loads(pickle.dumps(result)) == result


def test_waiting_prompts_cost_nothing_a_round(model, monkeypatch):
    visits, catch_up = [], Generation.catch_up
    monkeypatch.setattr(Generation, "catch_up", lambda self: visits.append(1) or catch_up(self))
    assert len(model.generate([[1]] * 640, max_tokens=1)) == 640
    assert len(visits) <= 2 * 640


def test_a_request_that_the_engine_drops_is_an_error_for_its_caller_alone(model, engine):
    failing, other = model.stream("Hi"), model.stream("Hi")
    assert next(failing) == "H"
    engine.submitted[0].error = "the logits are not finite"
    engine.cancel(engine.submitted[0])
    with pytest.raises(SpeccError, match="not finite"):
        next(failing)
    assert "".join(other) == "Hello there."
