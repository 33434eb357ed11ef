"""Checks that a target and its drafter mean the same by a token id."""

from tokenizers import Tokenizer

from specc.frontend.sources.messages import refusal
from specc.frontend.sources.source import Source, TextAssets


def check_same_tokenizer(target: Source, drafter: Source) -> None:
    """Ids that only one side has, such as added or padding tokens, are allowed."""
    if target.text is None or drafter.text is None:
        return
    ours, theirs = _tokens_by_id(target.text), _tokens_by_id(drafter.text)
    if differing := [token for token in ours.keys() & theirs.keys() if ours[token] != theirs[token]]:
        first = min(differing)
        raise refusal(
            f"the drafter {drafter.name}",
            f"has a different tokenizer from {target.name} "
            f"(id {first} is {theirs[first]!r} against {ours[first]!r}; {len(differing)} differ in all)",
            "choose a drafter of the same family, or --draft ngram",
        )


def _tokens_by_id(text: TextAssets) -> dict[int, str]:
    vocabulary = Tokenizer.from_str(text.tokenizer_json).get_vocab(with_added_tokens=True)
    return {token_id: token for token, token_id in sorted(vocabulary.items())}
