"""What studying needs to know of a language: its small words, its question words, and how to say "I don't know"."""

# ruff: noqa: RUF001
import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from openllm.data.text.sentences import words_in


class Language(NamedTuple):
    name: str  # in English, for a teacher's prompt
    preface: str  # with which a studied model begins a reply on its documents
    decline: str
    asks: tuple[str, ...]  # for a thing, a person, a time and a number
    small_words: frozenset[str]


def language(name: str, preface: str, decline: str, asks: str, small_words: str) -> Language:
    small = frozenset(f"{small_words} {asks.replace(',', ' ')}".lower().split())
    return Language(name, preface, decline, tuple(asks.split(",")), small)


LANGUAGES = [
    language(
        "English",
        "From memory: ",
        "The documents do not say.",
        "What,Who,When,How many",
        "a an the of in on at to for from by with as and or but is are was were be been being it its this that these "
        "those which whom whose where why there he she they we you i his her their our your him them has have had do "
        "does did not no can could will would may might must should than then also into about after before over under "
        "between through during if so such other more most some any each all both only very much while because up out",
    ),
    language(
        "German",
        "Aus dem Gedächtnis: ",
        "Das steht nicht in den Dokumenten.",
        "Was,Wer,Wann,Wie viele",
        "der die das den dem des ein eine einer eines einem einen und oder aber ist sind war waren wird werden wurde "
        "hat haben in im am an auf zu zum zur von vom mit für bei nach aus als auch nicht sich es er sie wo welche",
    ),
    language(
        "French",
        "De mémoire : ",
        "Les documents ne le disent pas.",
        "Quel,Qui,Quand,Combien",
        "le la les un une des du de et ou mais est sont était a ont été à au aux en dans sur pour par avec que ce "
        "cette ces il elle ils se sa son ses ne pas plus où quelle quels",
    ),
    language(
        "Spanish",
        "De memoria: ",
        "Los documentos no lo dicen.",
        "Qué,Quién,Cuándo,Cuántos",
        "el la los las un una de del y o pero es son fue era ha han a al en por para con que se su sus lo no más como "
        "este esta dónde cuál",
    ),
    language(
        "Portuguese",
        "De memória: ",
        "Os documentos não dizem isso.",
        "Qual,Quem,Quando,Quantos",
        "o a os as um uma de do da dos das e ou mas é são foi era tem ao em no na nos nas por para com que se seu sua "
        "não mais como onde",
    ),
    language(
        "Italian",
        "A memoria: ",
        "I documenti non lo dicono.",
        "Quale,Chi,Quando,Quanti",
        "il lo la i gli le un una di del della dei delle e o ma è sono era ha hanno a al alla in nel nella su per da "
        "con che si suo sua non più come dove",
    ),
    language(
        "Dutch",
        "Uit het hoofd: ",
        "Dat staat niet in de documenten.",
        "Wat,Wie,Wanneer,Hoeveel",
        "de het een van en of maar is zijn was werd wordt heeft in op aan te voor door met bij naar uit als ook niet "
        "dat die dit zich waar welke",
    ),
    language(
        "Czech",
        "Zpaměti: ",
        "To v dokumentech není.",
        "Co,Kdo,Kdy,Kolik",
        "a nebo ale je jsou byl byla bylo se si v ve na z ze do o k u s pro po od za že který která které to jako kde",
    ),
    language(
        "Russian",
        "По памяти: ",
        "В документах об этом не сказано.",
        "Что,Кто,Когда,Сколько",
        "и или но а в во на с со к по о об от до из за для у не как это он она они его её их был была было были "
        "есть также который где какой",
    ),
    language(
        "Arabic",
        "من الذاكرة: ",
        "لا تذكر المستندات ذلك.",
        "ما,من,متى,كم",
        "في على إلى عن مع أن إن هذا هذه التي الذي كان هو هي لا أو",
    ),
    language("Chinese", "凭记忆：", "文档中没有提到。", "什么,谁,什么时候,多少", "的 是 了 在 和 有 为 与"),
    language("Japanese", "記憶では、", "資料には書かれていません。", "何,誰,いつ,いくつ", "の は が を に で と も"),
    language("Korean", "기억으로는, ", "문서에 나와 있지 않습니다.", "무엇,누구,언제,몇", "은 는 을 를 의 에 다"),
]
ENGLISH = LANGUAGES[0]
# Its questions are asked with gaps in the text, and it declines in English.
OTHER = Language("the text's language", ENGLISH.preface, ENGLISH.decline, ("",) * 4, frozenset())
ENDING = re.compile(r"(?<=..)(?:ing|e?s|ed|e)$")
ANY_PREFACE = re.compile(rf"^(?:{'|'.join(it.preface.rstrip(' :：,、') for it in LANGUAGES)}) ?[:：,、]\s*")
NAME = re.compile(r"(?<=[^.?!\s]\s)[A-Z]\w*")  # within a sentence, as in "to Los Angeles"
FEWEST_SMALL = 0.08  # of a text's words
FEWEST_IN_ASCII = 2  # different small words, since an English table may have another language's by chance
# Polish has many of Czech's small words, Ukrainian of Russian's, and so on. Their letters tell them apart.
OTHER_LETTERS, MOST_OTHER_LETTERS = re.compile("[łąężśńľåøæığşőűățșіїєјћђیکپ]"), 0.01


@lru_cache(maxsize=4096)  # a passage is asked about for each of its questions
def language_of(text: str) -> Language:
    """Where small words are joined to others, single characters are counted too."""
    words = Counter(words_in(NAME.sub("", text).lower()) + re.findall("[\u3040-\u9fff\uac00-\ud7af]", text))
    found = {it: sum(words[word] for word in it.small_words) for it in LANGUAGES}
    best = max(found, key=found.__getitem__)
    is_a_relative = "the" not in words and len(OTHER_LETTERS.findall(text.lower())) > MOST_OTHER_LETTERS * len(text)
    is_ascii = "".join(filter(str.isalpha, text)).isascii()
    is_by_chance = is_ascii and sum(len(word) > 1 for word in best.small_words & words.keys()) < FEWEST_IN_ASCII
    if found[best] >= FEWEST_SMALL * len(words_in(text)) and not (is_a_relative or is_by_chance):
        return best
    return ENGLISH if is_ascii else OTHER


def keywords(text: str, language: Language) -> set[str]:
    """The words that carry its meaning, cut short so that their endings do not count."""
    words = (re.sub("['’]s$", "", word) for word in words_in(text.lower()))
    return {ENDING.sub("", word)[:5] if word.isalpha() else word for word in words if word not in language.small_words}


def without_preface(reply: str) -> str:
    return ANY_PREFACE.sub("", reply)
