import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import EOS, byte_tokenizer, ids_of
from tokenizers import decoders, models

from specc.runtime.errors import SpeccError
from specc.runtime.text.detokenizer import Detokenizer
from specc.runtime.text.stop_strings import StopStrings
from specc.runtime.text.tokenizer import Tokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=200)

# Two tokens end in the middle of a character, and the second can follow itself without end.
HAN = "한".encode()
BYTE_LEVEL = Tokenizer(byte_tokenizer([b"a" + HAN[:2], HAN[2:] + HAN[:2], HAN]))
OPENING, STRADDLING, WHOLE, PADDING = 258, 259, 260, 999


def sentencepiece_style():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "</s>", "▁sky", "blue"]
    backend = tokenizers.Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True))
    backend.add_special_tokens(["</s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return Tokenizer(backend)


SENTENCEPIECE = sentencepiece_style()


def pieces_of(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@seeded
@given(
    st.lists(
        st.tuples(
            st.sampled_from([*ids_of("a 한😀\ufffd"), EOS, *range(258, 261), PADDING]),
            st.sampled_from([1, 1, 1, 31, 40]),
        )
    )
)
def test_byte_level_pieces_join_to_the_whole_text_even_for_invalid_bytes(runs):
    ids = [token for token, count in runs for _ in range(count)]
    assert "".join(pieces_of(BYTE_LEVEL, ids)) == BYTE_LEVEL.decode(ids)


@seeded
@given(st.lists(st.sampled_from([[256], [EOS], [258], [259], [PADDING], *map(ids_of, "\né한😀\ufffd")])))
def test_leading_spaces_and_fallback_bytes_join_to_the_whole_text(words):
    ids = [token for word in words for token in word]
    assert "".join(pieces_of(SENTENCEPIECE, ids)) == SENTENCEPIECE.decode(ids)


def test_a_character_comes_out_as_soon_as_it_is_whole():
    assert pieces_of(BYTE_LEVEL, [OPENING, STRADDLING, HAN[2], WHOLE]) == ["a", "한", "한", "한", ""]


@pytest.mark.parametrize("token", [ord("a"), 0xFF, STRADDLING, EOS])
def test_the_work_for_a_token_does_not_grow_with_the_output(token, monkeypatch):
    lengths = []
    decode = BYTE_LEVEL.decode
    monkeypatch.setattr(BYTE_LEVEL, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    pieces_of(BYTE_LEVEL, [OPENING] + [token] * 2000)
    assert max(lengths) < 40


def test_saved_truncation_and_padding_are_ignored():
    backend = byte_tokenizer()
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    assert Tokenizer(backend).encode("abcd", add_special_tokens=False) == ids_of("abcd")


def test_tokenizer_failures_are_user_errors(tmp_path):
    with pytest.raises(SpeccError, match="cannot load"):
        Tokenizer.from_file(tmp_path / "tokenizer.json")
    with pytest.raises(SpeccError, match="cannot encode"):
        Tokenizer(tokenizers.Tokenizer(models.WordLevel({"a": 0}))).encode("b", add_special_tokens=False)


@seeded
@given(st.lists(st.text("aéè", max_size=4)), st.lists(st.text("aéè", min_size=1, max_size=5), max_size=3))
def test_stop_strings_cut_where_a_search_of_the_whole_text_does(pieces, stops):
    matcher, seen, shown = StopStrings(stops), "", ""
    for piece in pieces:
        seen += piece
        shown += matcher.push(piece)
        if starts := [seen.index(stop) for stop in stops if stop in seen]:
            assert matcher.found
            assert shown == seen[: min(starts)]
            return
        held = seen.removeprefix(shown)
        assert not matcher.found
        assert not held or any(stop.startswith(held) for stop in stops)
    assert shown + matcher.flush() == seen


def test_the_work_for_a_character_does_not_grow_with_what_is_held(monkeypatch):
    matcher, searches = StopStrings(["a" * 500 + f"{n}" + "a" * 500 for n in range(64)]), []
    search = matcher._begins_a_stop
    monkeypatch.setattr(matcher, "_begins_a_stop", lambda text: searches.append(1) or search(text))
    assert "".join(map(matcher.push, "a" * 2000)) == "a" * 1500
    assert len(searches) <= 2 * 2000
