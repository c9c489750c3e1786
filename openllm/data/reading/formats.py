"""The one reader: any supported file, as passages. Each heavy library is imported when its format turns up."""

from collections.abc import Iterator
from typing import Any

from openllm.data.passages import Passage
from openllm.data.reading import documents, first_release, markup, screening, tables
from openllm.data.reading.archives import ARCHIVES
from openllm.data.reading.columns import NotATableOfTextError, Reading
from openllm.data.reading.files import DataFile, damage_explained
from openllm.data.reading.sheets import SPREADSHEETS, read_sheets
from openllm.data.reading.skipped import (
    BINARY,
    IMAGES,
    INNER_ARCHIVES,
    NO_TEXT_COLUMN,
    OTHER_FORMATS,
    SetAsideError,
    Skipped,
)
from openllm.messages import Message

PICTURES = (*first_release.PICTURES, ".avif", ".xpm", ".xbm", ".pbm", ".pgm", ".ppm")
OTHER_DOCUMENTS = (".rtf", ".doc", ".odt", ".odp", ".ppt", ".pptx", ".mp3", ".mp4")
SUPPORTED = Message(
    "text, Markdown, source code, HTML, EPUB, PDF, DOCX, notebooks, subtitles, JSON Lines, JSON, CSV, TSV, "
    "spreadsheets, Parquet and Arrow"
)


def read_file(file: DataFile, reading: Reading, skipped: Skipped) -> Iterator[Passage]:
    """It may raise `SetAsideError` after some passages, when a secret turns up."""
    try:
        with damage_explained(file.name):
            if reading.settings.is_as_first_release:
                yield from first_release.read_by_suffix(file, reading, skipped)
            else:
                screen = screening.Screen(file, reading.settings, skipped)
                screen.check_name()
                yield from screen.passages(read_by_suffix(file, reading, skipped, screen))
    except NotATableOfTextError:
        if "/" not in file.name:
            raise
        raise SetAsideError(NO_TEXT_COLUMN) from None


def read_by_suffix(file: DataFile, reading: Reading, skipped: Skipped, screen: screening.Screen) -> Iterator[Passage]:
    suffix = file.suffix
    if suffix in PICTURES and reading.settings.image_column:  # the rows name those that count
        return iter(())
    if suffix in PICTURES:
        raise SetAsideError(IMAGES)
    if suffix in OTHER_DOCUMENTS:
        raise SetAsideError(OTHER_FORMATS)
    if suffix in ARCHIVES:
        raise SetAsideError(INNER_ARCHIVES)
    file.check_expansion()
    if suffix in tables.JSON_LINES and tables.is_one_json_value(next(file.text(reading.settings.codec))):
        suffix = ".json"
    if suffix in tables.TABLES:
        return screen.rows(tables.read_table(file, suffix, reading, skipped))
    if suffix in SPREADSHEETS:
        return screen.rows(read_sheets(file, reading, skipped))
    return documents.read_prose(file, screen.text(running_text(file, reading.settings.codec, skipped)), reading)


def running_text(file: DataFile, codec: Any, skipped: Skipped) -> Iterator[str]:
    if file.suffix == ".pdf":
        return documents.pdf_text(file, skipped)
    if file.suffix == ".docx":
        return documents.docx_text(file)
    if file.suffix == ".epub":
        return markup.epub_text(file)
    if file.suffix == ".ipynb":
        return documents.notebook_text(file, codec)
    if file.suffix in documents.SUBTITLES:
        return documents.subtitle_text(file, codec)
    if file.is_binary(codec):
        raise SetAsideError(BINARY)
    return markup.page_text(file, codec) if markup.is_page(file) else file.text(codec)
