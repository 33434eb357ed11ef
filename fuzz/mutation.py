"""Mutates a case as a tree, since changing its bytes would seldom get past the JSON parser."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from random import Random
from typing import Any

Place = tuple[Any, Any]  # a list or an object, and an index or key in it

_WHOLE = (0, 1, -1, 2, 16, 17, 64, 129, 1025, 2**20, 2**31, 2**32, 2**63, -(2**63) - 1, 2**64, 10**400)
_OTHERS = (None, True, False, "", [], {}, 0.0, 0.5, 1.0, -1.0, 1e-30, 1e308, float("inf"), float("nan"))
_CHARACTERS = (*"\0\t\n\r \"'\\{}[],:/.-09é²語😀\u2028\ufeff\ud800", "\\u", "../")


class Mutator:
    def __init__(self, seeds: list[Any], words: Iterable[str], mutate_bytes: Callable[..., bytes]) -> None:
        self._mutate_bytes, self._words = mutate_bytes, [*words]
        self._known = {  # what the seeds hold under each key
            name: sorted({json.dumps(holder[key]) for holder, key in places})
            for name, places in _places(seeds).items()
        }
        holders = (holder for places in _places(seeds).values() for holder, _ in places)
        self._objects = list({tuple(x): x for x in holders if isinstance(x, dict)}.values())
        self._keys, self._seeds = list(self._known), [json.dumps(each).encode() for each in seeds]
        self.accepted = deque[bytes](maxlen=256)  # by the parser, lately

    def __call__(self, data: bytes, max_size: int, seed: int) -> bytes:
        """The case keeps its keys, and each keeps its type."""
        self._random = Random(seed)
        # Most of a corpus is refusals, whose mutants would stop at the same check.
        starts = [data] if data else self._seeds, self._seeds, self.accepted or self._seeds
        case = json.loads(data := self._random.choice(self._random.choice(starts)))
        for _ in range(self._random.choice((1, 1, 1, 2, 3))):
            holder, key = self._place(case)
            holder[key] = self._edited(holder[key]) if holder is case else self._changed(holder[key], key)
        mutated = json.dumps(case).encode()
        return mutated if len(mutated) <= max_size else data

    def _place(self, root: Any) -> Place:
        """Each key is as likely as any other, however seldom it occurs."""
        return self._random.choice(self._random.choice(list(_places(root).values())))

    def _changed(self, value: Any, key: Any) -> Any:
        chance, pick = self._random.random(), self._random.choice
        if chance < 0.2:
            return self._seen(key if key in self._known else pick(self._keys))
        if chance < 0.35:
            return deepcopy(pick((*_WHOLE, *_OTHERS, *_OTHERS, [value], {str(key): value})))
        return self._edited(value)

    def _seen(self, key: str) -> Any:
        return json.loads(self._random.choice(self._known[key]))

    def _edited(self, value: Any) -> Any:
        """Another value of the same type."""
        random, pick = self._random, self._random.choice
        match value:
            case bool():
                return not value
            case int():
                return pick((value + 1, value - 1, value * 2, pick(_WHOLE), random.randrange(1 << 16)))
            case float():
                return pick((-value, value * 2, random.random(), 1e-7, 1e308))
            case str():
                return self._edited_text(value)
            case list():
                start, stop = sorted(random.randint(0, len(value)) for _ in "ab")
                middle = pick(
                    ([], [self._seen(pick(self._keys))], value[start:stop] * 2, value[start:stop][::-1])
                )
                return value[:start] + deepcopy(middle) + value[stop:]
            case dict() if value and random.random() < 0.3:
                moved = value.pop(key := pick(list(value)))
                return pick((value, value | {self._edited_text(key): moved}))
            case dict():  # gains a key from a seed's object that is like it
                alike = [
                    each
                    for each in self._objects
                    if each.keys() & value.keys() and each.keys() - value.keys()
                ]
                key = pick(list(pick(alike or self._objects)))
                return value | {key: self._seen(key)}
        return self._seen(pick(self._keys))

    def _edited_text(self, text: str) -> str:
        random, pick = self._random, self._random.choice
        if text.startswith(("[", "{")) and random.random() < 0.6:
            with suppress(ValueError, RecursionError):  # JSON inside a string
                holder, key = self._place(inner := [json.loads(text)])
                holder[key] = self._changed(holder[key], key)
                return json.dumps(inner[0])
        if (chance := random.random()) < 0.25:  # libFuzzer knows which constants the code compared with
            data = text.encode(errors="surrogatepass") or b" "
            return self._mutate_bytes(data, len(data) + 16).decode(errors="replace")
        if chance < 0.35:
            return pick(self._words)
        start = random.randint(0, len(text))
        stop = start + pick((0, 0, 1, 2, 8, 64))
        middle = pick(("", text[start:stop], pick(self._words), pick(self._words), pick(_CHARACTERS)))
        times = random.choices((1, 2, 100, 50_000 // (len(middle) + 1)), (200, 20, 4, 1))[0]
        return text[:start] + middle * times + text[stop:]


def _places(root: Any) -> dict[str, list[Place]]:
    """By key. The items of a list go under the list's key and `[]`."""
    places, pending = defaultdict(list), [("", root)]
    for outer, holder in pending:
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            name = key if isinstance(key, str) else outer + "[]"
            places[name].append((holder, key))
            if isinstance(value, dict | list):
                pending.append((name, value))
    return places
