"""Varied prompts, written by the target.

A chat model that is stopped inside the user's turn goes on to write a request (Magpie, arXiv 2406.08464).
Such requests are short, so others wrap a task around passages that the target wrote as plain text.
"""

import random
import re
from collections.abc import Sequence
from functools import cache, partial

from specc.training.text import Text
from specc.training.writers import Writer, WritingJob

_REQUEST_OPENINGS = (
    *[""] * 8,
    *("Who", "What is", "When did", "Where is", "Why do", "How many", "How can I", "Which", "Is it"),
    *("who was", "what is the", "when was the", "where did the", "who wrote", "how long", "when does"),
    *("Write a", "Write an email", "Write a story", "Compose a", "Draft a", "Describe", "Explain", "Compare"),
    *("Suggest", "List", "Give me", "Imagine you are", "Pretend", "Help me", "I need", "Can you", "Edit"),
    *("Write a Python function", "Write a function that", "Implement", "Write a program", "Fix this code:\n"),
    *("Finish this function:\n```python\ndef", "from typing import List\n\n\ndef", "def", "Write a SQL"),
    *("Solve", "A shop sells", "If a", "There are", "Find the", "Tom has", "A farmer", "Calculate"),
)
_PASSAGE_OPENINGS = (
    *("The", "A", "In", "On", "After", "When", "It was", "She", "He", "Two", "More than", "Last week,"),
    *("Police", "A man", "A woman", "Officials", "The government", "Scientists", "The company", "A court"),
    *("Manchester", "The team", "The coach", "LONDON", "WASHINGTON", "NEW YORK", "The president", "A mother"),
    *("The film", "The album", "The series", "The song", "The war", "The city of", "The river", "The novel"),
    *("In 18", "In 19", "In 20", "Born in", "The history of", "The first", "The University of", "The human"),
)
_FOREIGN_OPENINGS = {
    "German": ("Die Regierung", "Der neue", "Das ist nicht", "Ich habe", "Wir müssen", "Nach dem", "Es gibt"),
    "French": ("Le gouvernement", "Nous avons", "Il y a", "Dans la", "Je ne"),
    "Spanish": ("El gobierno", "Los niños", "No hay", "En el año", "Por eso"),
}
_PASSAGE_TASKS = (
    "Summarize this text.\n\n{text}",
    "Write a summary of the article below.\n\n{text}",
    "Give me a summary: {text}",
    "{text}\n\nSummarize the above.",
    "{text}\n\nWhat are the main points?",
    "Rewrite this more clearly:\n{text}",
    "{text}\n\nWhat does it say about {name}?",
    "{text}\nwho or what is {name}",
    "Use the passages to answer the question.\n\n{text}\n\nQuestion: {question}",
    "{text}\n{question}",
    "{question}\n\nContext:\n{text}",
)
_TRANSLATION_TASKS = (
    "Translate from {language} into English: {text}",
    'Put this {language} sentence into English.\n"{text}"',
    "Translate: {text}",
)
_PASSAGE_SHARE, _TRANSLATION_SHARE = 0.3, 0.06
_USES_OF_A_PASSAGE, _MOST_PASSAGES = 3, 4
_REQUEST_TOKENS, _PASSAGE_TOKENS, _SENTENCE_TOKENS = 128, 240, 48
_TEMPERATURE = 0.85
_RANDOM_IDS = 8


def invent(count: int, text: Text, writer: Writer, room: int, seed: int) -> list[list[int]]:
    """`room` bounds each text that the target writes, but not a prompt that joins several."""
    chooser, tokenizer = random.Random(seed), text.tokenizer
    if tokenizer is None:
        return [chooser.choices(range(text.vocabulary), k=min(_RANDOM_IDS, room)) for _ in range(count)]

    def continued(openings: Sequence[tuple[str, int]], in_turn: bool = False) -> list[str]:
        encode = cache(
            text.unfinished_turn if in_turn else partial(tokenizer.encode, add_special_tokens=True)
        )
        jobs = []
        for opening, tokens in openings:
            ids = encode(opening)
            jobs.append(WritingJob(ids[-(room - 1) :], max(min(tokens, room - len(ids)), 1), _TEMPERATURE))
        written = writer.write(jobs, chooser.getrandbits(48))
        return [
            _whole_sentences(opening + tokenizer.decode(ids), ids[-1] in text.end_ids)
            for (opening, _), ids in zip(openings, written, strict=True)
        ]

    if text.template is None:
        openings = [(chooser.choice(_PASSAGE_OPENINGS), chooser.randint(4, 64)) for _ in range(count)]
        return [text.prompt(each) for each in continued(openings)]

    tasks, translations = int(count * _PASSAGE_SHARE), int(count * _TRANSLATION_SHARE)
    openings = [
        (chooser.choice(_REQUEST_OPENINGS), _REQUEST_TOKENS) for _ in range(count - tasks - translations)
    ]
    requests = continued(openings, in_turn=True)
    foreign = [(name, each) for name, listed in _FOREIGN_OPENINGS.items() for each in listed]
    languages = chooser.choices(foreign, k=translations)
    openings = [(opening, _SENTENCE_TOKENS) for _, opening in languages]
    distinct = tasks * (1 + _MOST_PASSAGES) // (2 * _USES_OF_A_PASSAGE) + bool(tasks)
    passages = continued(
        openings + [(chooser.choice(_PASSAGE_OPENINGS), _PASSAGE_TOKENS) for _ in range(distinct)]
    )
    sentences, passages = passages[:translations], passages[translations:]

    prompts = [
        chooser.choice(_TRANSLATION_TASKS).format(language=language, text=sentence.partition("\n")[0])
        for (language, _), sentence in zip(languages, sentences, strict=True)
    ]
    questions = [each for each in requests if len(each) < 120 and each[:2].lower() == "wh"] or ["What is it?"]
    for _ in range(tasks):
        joined = "\n".join(chooser.choices(passages, k=chooser.randint(1, _MOST_PASSAGES)))
        name = chooser.choice(re.findall(r"(?<=[a-z] )[A-Z]\w+(?: [A-Z]\w+)*", joined) or ["this"])
        prompts.append(
            chooser.choice(_PASSAGE_TASKS).format(text=joined, name=name, question=chooser.choice(questions))
        )
    prompts += requests
    chooser.shuffle(prompts)
    return text.requests(prompts)


def _whole_sentences(text: str, has_ended: bool) -> str:
    """Text that ran out of tokens is cut back to its last full stop or line."""
    last = max(map(text.rfind, (". ", "? ", "\n")))
    return (text if has_ended or last < 0 else text[: last + 1]).strip()
