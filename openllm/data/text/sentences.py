"""Words, sentences and clauses, in scripts with spaces and without."""

import re

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai, Chinese, Japanese and others
MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0971-\u0dff"  # accents and vowel signs
SIGNED_LETTER = r"(?<!\d)[A-Za-z](?:\+\+|#)"  # C++ and C# are not C
SPELLED = rf"(?:{SIGNED_LETTER}|[^\W_{UNSPACED}](?:[^\W_{UNSPACED}]|[{MARKS}])*+)"
WORD = re.compile(rf"[{UNSPACED}]{{1,2}}|{SPELLED}(?:[.,:'’/-]{SPELLED})*")  # noqa: RUF001
SENTENCE_END = re.compile(r"""[.!?؟।]["'”’)]*(?:\[\d+\]|:[\d,–]+)*\s+(?=\S)|[。！？]["”」』)]*\s*""")  # noqa: RUF001
ABBREVIATED = re.compile(
    r"(?<![\w’'])(?:[^\W\d_]|(?:[^\W\d_]\.)+[^\W\d_]|Mrs?|Ms|Dr|Prof|St|Mt|No|Nr|Jr|Sr|Gen|Fig|vs|cf|ca|approx|bzw)\.$"  # noqa: RUF001
)
NEAR = 24  # characters around a stop that tell whether it ends a sentence
# Where a long sentence may be divided, the best places first.
BREAKS = [
    re.compile(pattern)
    for pattern in (
        r"[;；]\s*|\s[–—-]\s",  # noqa: RUF001
        r",\s(?=(?:and|but|while|whereas|although|though|however|with|followed)\b)|\s(?=\([^)]{40})",
        r",\s(?=[a-z])|:\s",
        r",\s|[，、]",  # noqa: RUF001
        r"\s(?=(?:that|which|who|because|when|where|and|but|as|to)\b)",
        rf"\s|(?<=[{UNSPACED}])",
    )
]


def words_in(text: str) -> list[str]:
    """Where a script has no spaces, two characters count as a word."""
    return WORD.findall(text)


def sentences_in(text: str) -> list[str]:
    text = re.sub(rf"(?<=[{UNSPACED}])\n(?=[{UNSPACED}])", "", text)
    text, found, start = " ".join(text.split()), [], 0
    for end in SENTENCE_END.finditer(text):
        before, after = text[max(start, end.end() - NEAR) : end.end()].rstrip(), text[end.end() : end.end() + NEAR]
        is_day = re.search(r"(?<!\S)\d\d?\.$", before) and re.match(r"\w+ \d{4}", after)  # 3. Mai 1990
        if not (after[:1].islower() or is_day or ABBREVIATED.search(before)):
            found.append(text[start : end.end()].strip())
            start = end.end()
    return list(filter(None, [*found, text[start:].strip()]))


def clauses_of(sentence: str, longest: int) -> list[str]:
    """Pieces of at most so many words, divided near the middle at the best kind of place that there is."""
    if (count := len(words_in(sentence))) <= longest:
        return [sentence]
    for kind in BREAKS:
        places = [
            (abs(before - count / 2), found)
            for found in kind.finditer(sentence)
            if longest / 4 <= (before := len(words_in(sentence[: found.start()]))) <= count - longest / 4
            and (kind is BREAKS[-1] or sentence.count("(", 0, found.start()) <= sentence.count(")", 0, found.start()))
        ]
        if places:
            found = min(places, key=lambda place: place[0])[1]
            return [*clauses_of(sentence[: found.start()], longest), *clauses_of(sentence[found.end() :], longest)]
    return [sentence]
