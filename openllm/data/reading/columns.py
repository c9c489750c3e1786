"""From a table's rows to passages: which columns hold the text, and how a row is rendered."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from openllm.data.passages import Passage, cut
from openllm.data.reading import limits
from openllm.data.reading.files import check_row_size
from openllm.messages import Message, UserError
from openllm.settings import DataSettings
from openllm.settings.resolved import DEFAULT_SEQ_LEN

Row = tuple[int, dict[str, Any]]  # with the number of its line or row
SAMPLE_ROWS = 100
WORDS = re.compile(r"[^\W\d_]{2}")
IDENTIFIER = re.compile(r"[!-~]*\d[!-~]*")
MARK = re.compile(r"%(\w+)%")
SHARE_GPT_ROLES = {"human": "user", "gpt": "assistant"}
CONVERSATION_COLUMNS = ("messages", "conversations")


def normalise(column: str) -> str:
    return column.strip().casefold()


@dataclass(frozen=True)
class Reading:
    """How to read a source."""

    settings: DataSettings
    seq_len: int = DEFAULT_SEQ_LEN
    # Earlier material need not have the new data's columns: without them, it is read as plain text.
    earlier: bool = False

    @property
    def passage_size(self) -> int:
        # Twice this stays whole, and 16 characters a token is more than text reaches: what fits is never cut.
        return 8 * self.seq_len

    @property
    def columns(self) -> set[str]:
        """The names by which a header can be recognised."""
        settings = self.settings
        templated = (name for key in settings.row_formats for name in key.split(","))
        named = [settings.text_column, settings.prompt_column, settings.response_column, *templated]
        if settings.chat_template:
            named += CONVERSATION_COLUMNS
        if self.earlier:
            named.append("text")
        return {normalise(name) for name in named if name}


class BrokenRowError(UserError):
    """Its text completes a sentence that says where the row is."""


class NotATableOfTextError(UserError):
    """Figures or settings, which is a mistake in a file that was named, and no surprise in a folder."""


def value_of(row: dict[str, Any], column: str) -> Any:
    if column in row:
        return row[column]
    return next((value for name, value in row.items() if normalise(name) == normalise(column)), None)


def text_of(row: dict[str, Any], column: str) -> str:
    value = value_of(row, column)
    if isinstance(value, list | dict | bytes):
        raise BrokenRowError(
            "{column!r} holds a {__name__}, not text. Give each row a string there",
            column=column,
            __name__=type(value).__name__,
        )
    return "" if value is None or value != value else str(value)  # pandas writes NaN for an empty cell


def is_prose(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(is_prose, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(WORDS.search(value)) and not IDENTIFIER.fullmatch(value)


def render_template(formats: dict[frozenset[str], str], row: dict[str, Any]) -> list[Passage]:
    values = {column: text for column in frozenset().union(*formats) if (text := text_of(row, column)).strip()}
    if not values:
        return []
    if (template := formats.get(frozenset(values))) is None:
        raise BrokenRowError(
            "no format fits its filled columns. Add one with the key {names!r}", names=",".join(sorted(values))
        )
    marks = re.compile("%({})%".format("|".join(map(re.escape, values))), re.IGNORECASE)
    if unknown := MARK.search(marks.sub(" ", template)):
        raise BrokenRowError(
            "its format has the mark {unknown}, which the format's key lacks. Correct the format", unknown=unknown[0]
        )
    return [Passage(marks.sub(lambda mark: values[normalise(mark[1])], template))]


def render_pair(row: dict[str, Any], prompt: str, response: str) -> list[Passage]:
    if prompt not in row and normalise(prompt) not in map(normalise, row) and text_of(row, response):
        raise BrokenRowError("it has no {prompt!r}. Add that, or remove the row", prompt=prompt)
    return [Passage(text_of(row, response), prompt=text_of(row, prompt))]


def spoken(content: Any) -> str:
    """A message's text, which some formats give as a list of parts."""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def render_conversation(turns: Any) -> list[Passage]:
    """One passage for each of the assistant's turns, with all that came before as its prompt."""
    try:
        messages = [
            {"role": turn["role"], "content": spoken(turn["content"])}
            if "role" in turn
            else {"role": SHARE_GPT_ROLES.get(turn["from"], turn["from"]), "content": spoken(turn["value"])}
            for turn in turns or []
        ]
        answers = [
            at for at, turn in enumerate(messages) if at and turn["content"].strip() and turn["role"] == "assistant"
        ]
    except (KeyError, TypeError, AttributeError):
        raise BrokenRowError(
            "the conversation is malformed. Give a list of objects with a role and a content"
        ) from None
    return [Passage(messages[at]["content"], prompt=messages[:at]) for at in answers]


def choose_renderer(name: str, sample: list[Row], reading: Reading) -> Callable[[dict[str, Any]], list[Passage]]:
    settings = reading.settings
    columns = list(dict.fromkeys(column for _, row in sample for column in row))
    present = set(map(normalise, columns))

    def has(*wanted: str) -> bool:
        return set(map(normalise, wanted)) <= present

    def is_flat(column: str) -> bool:
        return not any(isinstance(row.get(column), list | dict) for _, row in sample)

    def refuse(problem: str, flag: str) -> UserError:
        return UserError(
            "{name} {problem}. Its columns are {names}. Choose with {flag}.",
            name=name,
            problem=problem,
            names=", ".join(map(repr, columns)),
            flag=flag,
        )

    prompt, response = settings.prompt_column, settings.response_column
    formats = {frozenset(map(normalise, key.split(","))): template for key, template in settings.row_formats.items()}
    if formats and any(has(*key) for key in formats):
        return lambda row: render_template(formats, row)
    if prompt and response and has(prompt, response):
        return lambda row: render_pair(row, prompt, response)
    if settings.chat_template and not prompt:
        for column in filter(has, (*CONVERSATION_COLUMNS, settings.text_column)):
            if any(isinstance(value_of(row, column), list) for _, row in sample):
                return lambda row, column=column: render_conversation(value_of(row, column))  # type: ignore[misc]
    if not reading.earlier:
        if formats:
            raise refuse(Message("has none of the formats' columns"), Message("the keys of --format-file"))
        if settings.has_pairs:
            raise refuse(
                Message("lacks the columns of a pair or a conversation"),
                Message("--prompt-column and --response-column"),
            )
        if not has(settings.text_column) and settings.text_column != "text":
            raise refuse(Message("has no column {text_column!r}", text_column=settings.text_column), "--text-column")
    named = [wanted for wanted in (settings.text_column, "text") if has(wanted)]
    prose = [column for column in columns if any(is_prose(row.get(column)) for _, row in sample)]
    candidates = named[:1] or (columns if len(columns) == 1 else prose)
    if len(candidates) != 1 or not (named or is_flat(candidates[0])):
        refusal = refuse(Message("has no column 'text', and not just one that holds text"), "--text-column")
        is_settings = len(sample) == 1 and name.lower().endswith(".json")
        raise NotATableOfTextError(refusal.message) if is_settings or not candidates else refusal
    return lambda row: [Passage(text_of(row, candidates[0]))]


def from_rows(name: str, unit: str, rows: Iterable[Row], reading: Reading, skipped: Counter[str]) -> Iterator[Passage]:
    """`unit` is what the rows' numbers count: "line" or "row"."""
    rows, sample, characters = iter(rows), [], 0
    for number, row in rows:
        if not row:
            skipped["empty rows"] += 1
            continue
        sample.append((number, row))
        characters += sum(len(value) for value in row.values() if isinstance(value, str))
        if len(sample) == SAMPLE_ROWS or characters > limits.ROW_CHARACTERS:
            break
    if not sample:
        return
    render, size = choose_renderer(name, sample, reading), reading.passage_size
    for number, row in itertools.chain(sample, rows):
        try:
            passages = render(row)
        except BrokenRowError as error:
            raise UserError(
                "{name}, {unit} {number}: {error}.", name=name, unit=unit, number=number, error=error
            ) from None
        if not passages or not passages[0].text or passages[0].text.isspace():
            skipped["rows with text only in other columns" if any(map(is_prose, row.values())) else "empty rows"] += 1
        elif passages[0].prompt is None and len(text := passages[0].text) > 2 * size:
            check_row_size(f"{name}, {unit} {number}", len(text))
            yield from cut(text, size)
        else:
            yield from passages
