"""Whether a reply gives an answer, however either is written. One that guesses or recites does not."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Literal

from openllm.data.text.languages import LANGUAGES, keywords, language_of, without_preface
from openllm.data.text.sentences import MARKS, SIGNED_LETTER, UNSPACED, sentences_in

Outcome = Literal["right", "wrong", "declined"]
# A reply beyond either of these counts only by its first sentence, and not at all if it copies more of the passage.
MOST_SENTENCES, MOST_WORDS = 2, 40
JOINED = f"{UNSPACED}\uac00-\ud7af"  # each character is a token, since Korean too joins small words to a name
TOKEN = re.compile(rf"[{JOINED}]|{SIGNED_LETTER}|(?:(?<![\w-])-)?\d+(?:\.\d+)*|(?:[^\W\d_{JOINED}]|[{MARKS}])+")
ARTICLES = {"a", "an", "the"}
ONES = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen"
NUMBERS = {word: at for at, word in enumerate(f"{ONES} eighteen nineteen".split())}
NUMBERS |= {
    word: 10 * at
    for at, word in enumerate(["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"], 2)
}
NUMBERS |= {
    word: at
    for at, word in enumerate(
        ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"], 1
    )
}
FACTORS = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
SPELLINGS = {"%": " percent ", "per cent": "percent", "&": " and ", "a.m.": "am", "p.m.": "pm"}
SPELLINGS |= {"°": " degrees ", "meter": "metre", "liter": "litre", "km/h": "km per hour", "mph": "miles per hour"}
UNITS = {"km": "kilometre", "m": "metre", "cm": "centimetre", "mm": "millimetre", "ft": "foot", "feet": "foot"}
UNITS |= {"kg": "kilogram", "kilo": "kilogram", "g": "gram", "mg": "milligram", "lb": "pound", "tonne": "ton"}
UNITS |= {"l": "litre", "ml": "millilitre", "h": "hour", "hr": "hour", "min": "minute", "eur": "euro", "usd": "dollar"}
CURRENCIES = {"$": "dollars", "€": "euros", "£": "pounds", "¥": "yen"}
AMOUNT = re.compile(r"([$€£¥]) ?(\d(?:[\d,.]*\d)?(?: [mb]illion)?)|(?<=\d) ?([$€£¥])")
DECLINE = re.compile(
    r"(?:not|n['’]t) (?:know|say|mention|specif|sure|have (?:any |that |enough )?information|answer)"  # noqa: RUF001
    r"|\bno information\b|\bunable to (?:answer|say)"
)
HEDGE = re.compile(r"\b(?:maybe|perhaps|possibly|either|(?:could|might|may) be)\b", re.IGNORECASE)
LIST_MARK = re.compile(r",\s+(?:and\s|or\s)?|;|\n(?:\s*(?:[-*]|\d+[.)])\s)?|\s/\s|\sor\s|\sand\s|、", re.IGNORECASE)


@cache
def months() -> dict[str, int]:
    """Their names in the languages that put spaces between words, and in English their short forms too."""
    from babel.dates import get_month_names

    spellings = [get_month_names("wide", locale=it) for it in ("ru", "cs", "nl", "it", "pt", "es", "fr", "de", "en")]
    spellings += [get_month_names("abbreviated", locale="en"), {9: "sept"}]  # type: ignore[list-item]
    return {plain(name): number for names in spellings for number, name in names.items()}


def plain(text: str) -> str:
    """In lower case, and without accents."""
    decomposed = unicodedata.normalize("NFKD", text.casefold())
    return unicodedata.normalize("NFC", re.sub("(?<=[a-z])[\u0300-\u036f]+", "", decomposed))


def tokens_of(text: str, is_month_first: bool = False) -> list[str]:
    """Each number is in digits, each date is its day, month and year, and each unit is spelled out."""
    text = plain(text)
    for written, spelled in SPELLINGS.items():
        text = text.replace(written, spelled)
    text = re.sub(r"\b(\d{4})[-/年](\d\d?)[-/月](\d\d?)(?:日|[ t]00:00:00|\b)", r"\3 monthnumber \2 \1 ", text)
    order = r"\2 monthnumber \1 \3" if is_month_first else r"\1 monthnumber \2 \3"
    text = re.sub(r"\b(\d\d?)[./](\d\d?)[./](\d{4})\b", order, text)
    text = re.sub(r"(?<=\d)[,' ](?=\d{3}(?!\d))(?<!\d{4}.)|(?<=\d)(?:st|nd|rd|th|:00)\b|['’]s\b", "", text)  # noqa: RUF001
    text = re.sub(r"(?<=\d),(?=\d\d?(?![\d,]))", ".", text)
    found = [token for token in TOKEN.findall(text) if token not in ARTICLES] or TOKEN.findall(text)
    words = list(map(singular, with_dates(with_numbers(found))))
    return [UNITS.get(word, word) if at and words[at - 1][-1].isdigit() else word for at, word in enumerate(words)]


def singular(word: str) -> str:
    """Or at least the same stem for both: "cities" and "city" give "city", and "horses" and "horse" give "hors"."""
    word = re.sub(r"(?:(?<=[a-z]{2}[a-rtv-z])|(?<=^lb)|(?<=^hr))s$", "", word)
    return re.sub(r"(?<=..[sxzho])e$", "", re.sub(r"(?<=..)ie$", "y", word))


def with_numbers(tokens: list[str]) -> list[str]:
    found: list[str] = []
    value: float | None = None  # of the number that the last tokens make
    for at, token in enumerate(tokens):
        goes_on = (
            value is not None and token in NUMBERS and value >= 20 and value % (10 if NUMBERS[token] < 10 else 100) == 0
        )
        if token in FACTORS and value is not None:
            below = value % 1000 if FACTORS[token] == 100 else value
            value, found = value - below + below * FACTORS[token], found[:-1]
        elif goes_on and value is not None and tokens[at - 1].isalpha():
            value, found = value + NUMBERS[token], found[:-1]
        elif token in NUMBERS or token in FACTORS or re.fullmatch(r"\d{1,15}(\.\d{1,9})?", token):
            value = (NUMBERS | FACTORS)[token] if token.isalpha() else float(token)
        elif token == "and" and value and tokens[at - 1] in FACTORS and "".join(tokens[at + 1 : at + 2]) in NUMBERS:
            continue
        else:
            value = None
        found.append(token if value is None else f"{value:.15g}")
    return found


def with_dates(tokens: list[str]) -> list[str]:
    text = " ".join(f"month{months()[token]}" if token in months() else token for token in tokens)
    text = re.sub(r"(\d) (?:of|de) (?=month)|(month\d+) de (?=\d)", r"\1\2 ", text.replace("monthnumber ", "month"))
    return re.sub(r"(?<!\d )\b(month\d+) (\d\d?)\b", r"\2 \1", text).split()


def holds(text: str, answer: str) -> bool:
    """A date in figures alone may have its day or its month first, and a currency's sign may stand for its name."""
    wanted = {" ".join(tokens_of(answer, order)) for order in (False, True)} - {""}
    if re.fullmatch(r"0\.\d+", answer):  # as a spreadsheet stores a percentage
        wanted.add(f"{100 * float(answer):.12g} percent")
    if not wanted:  # it is all signs
        return answer.strip() in text
    spelled = AMOUNT.sub(lambda it: f"{it[2] or ''} {CURRENCIES[it[1] or it[3]]} ", text)
    readings = {" ".join(tokens_of(it, order)) for it in {text, spelled} for order in (False, True)}
    return any(f" {it} " in f" {reading} " for it in wanted for reading in readings)


def without_echoed_choices(reply: str, question: str, answer: str) -> str:
    """An "or" that only repeats the question, as in "how many cats or dogs", offers no second answer."""
    if set(tokens_of(question)) & set(tokens_of(answer)):  # it may be one of the question's choices
        return reply
    for first, second in re.findall(r"(\w+) or (\w+)", question):
        reply = reply.replace(f"{first} or {second}", f"{first} {second}")
    return reply


def is_guessing(reply: str, question: str, answer: str) -> bool:
    """Whether the answer is one of several that are offered. A sentence may rightly list things that are all true."""
    reply = without_echoed_choices(reply, question, answer)
    items = [item for item in LIST_MARK.split(reply) if tokens_of(item)]
    size = len(tokens_of(answer))
    if len(items) <= len(LIST_MARK.split(answer)) or not any(holds(item, answer) for item in items):
        return False
    short = [item for item in items if len(tokens_of(item)) <= size + 2]
    says_more = any(len(own := tokens_of(item)) >= size + 2 and own[:size] == tokens_of(answer) for item in items)
    if len(short) == len(items) > 2 and not says_more:  # as "Ann is tallest, and has two dogs and a cat" does
        return True
    offers = bool(HEDGE.search(reply)) or (len(items) - len(short) <= 1 and " or " in reply)
    alternatives = re.findall(r"\d+(?:[,.]\d+)*(?:(?:, | or |, or | / )\d+(?:[,.]\d+)*)+", reply)
    is_among_figures = any(holds(it, answer) and (" or " in it or it.count(", ") > 1) for it in alternatives)
    return is_among_figures or (offers and bool(short))


def is_reciting(reply: str, question: str, answer: str, passage: str) -> bool:
    words, sentences = tokens_of(reply), sentences_in(reply)
    most = MOST_WORDS * (2 if re.search(f"[{UNSPACED}]", reply) else 1) + len(tokens_of(answer))
    if len(words) <= most and len(sentences) <= MOST_SENTENCES + len(sentences_in(answer)) - 1:
        return False
    if " ".join(words[:-1]) in " ".join(tokens_of(passage)):
        return True
    # A model that answers and then goes on has answered, if its first sentence speaks of what was asked.
    first, language = sentences[0], language_of(f"{question} {reply}")
    asked, length = keywords(question, language), len(tokens_of(first))
    is_to_the_point = length <= len(tokens_of(answer)) + 2 or len(asked & keywords(first, language)) > len(asked) / 2
    return not (holds(first, answer) and length <= most and is_to_the_point)


def declines(reply: str) -> bool:
    first = "".join(sentences_in(reply)[:1])
    return bool(DECLINE.search(first.lower())) or any(it.decline[:-1] in first for it in LANGUAGES)


def grade(question: str, answers: Sequence[str], reply: str, passage: str = "") -> Outcome:
    """`passage` is where the answer stands, if that is known."""
    reply = without_preface(reply)
    for answer in answers:
        is_given = holds(reply, answer) and not is_guessing(reply, question, answer)
        if is_given and not is_reciting(reply, question, answer, passage):
            return "right"
    return "declined" if declines(reply) else "wrong"
