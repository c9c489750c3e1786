"""The text of HTML and EPUB, with its paragraphs, lists and code, and without what a reader would not read."""

import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote

import webencodings

from openllm.data.reading import limits
from openllm.data.reading.archives import checked_zip
from openllm.data.reading.files import DataFile
from openllm.data.reading.limits import check_unpacked_size

PARAGRAPHS = {"p", "h1", "h2", "h3", "h4", "h5", "h6", "pre", "blockquote", "table", "ul", "ol", "dl", "hr", "title"}
LINES = {"div", "li", "tr", "dt", "dd", "section", "article", "header", "footer", "aside", "main", "summary"}
LINES |= {"details", "figure", "figcaption", "caption", "address", "form", "center"}
UNREAD = {"script", "style", "template", "noscript", "nav", "svg", "select", "button", "iframe", "rt", "rp"}
UNREAD_ROLES = {"navigation", "search"}
SPACES = re.compile(r"[ \t\n\f]+")  # not those of no-break or of CJK, which are text
DECLARED_ENCODING = re.compile(rb"""<(?:meta[^>]+charset|\?xml[^>]+encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
PAGE_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)\b", re.IGNORECASE)
TEMPLATE_START = re.compile(rb"\s*(\{[%#{]|<%|<\?php)")


class PageText:
    """A target for lxml's parser. It builds no tree, so a page may have any size."""

    def __init__(self, unread: set[str]) -> None:
        self.unread = unread
        self.pieces: list[str] = []
        self.unread_depth = self.preformatted_depth = 0
        self.has_text = False
        # White space and a list's marker are owed until more text comes, so that empty elements leave no trace.
        self.newlines, self.gap, self.marker = 0, "", ""

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        if self.unread_depth or tag in self.unread or (attributes and is_unread(attributes)):
            self.unread_depth += 1
            return
        self._break_at(tag)
        if tag == "pre":
            self.preformatted_depth += 1
        elif tag == "br":
            self.newlines = min(2, self.newlines + 1)
        elif tag == "li":
            self.marker = "- "
        elif tag in ("td", "th"):
            self.gap = " | "

    def end(self, tag: str) -> None:
        if self.unread_depth:
            self.unread_depth -= 1
            return
        self._break_at(tag)
        if tag == "pre":
            self.preformatted_depth -= 1
        elif tag == "li":
            self.marker = ""

    def data(self, text: str) -> None:
        if self.unread_depth:
            return
        if self.preformatted_depth:
            body = text.strip("\n")
            self.newlines = max(self.newlines, len(text) - len(text.lstrip("\n")))
            if body:
                self._write(body)
                self.newlines = len(text) - len(text.rstrip("\n"))
            return
        text = SPACES.sub(" ", text)
        if text.startswith(" "):
            self.gap = self.gap or " "
        if words := text.strip(" "):
            self._write(words)
            self.gap = " " * text.endswith(" ")

    def close(self) -> None:
        pass

    def take(self) -> str:
        text, self.pieces = "".join(self.pieces), []
        return text

    def _break_at(self, tag: str) -> None:
        if tag in PARAGRAPHS:
            self.newlines = 2
        elif tag in LINES:
            self.newlines = max(self.newlines, 1)

    def _write(self, text: str) -> None:
        before = "\n" * self.newlines or self.gap if self.has_text else ""
        self.pieces.append(before + self.marker + text)
        self.newlines, self.gap, self.marker, self.has_text = 0, "", "", True


def is_unread(attributes: Mapping[str, str]) -> bool:
    is_anchor_sign = "headerlink" in attributes.get("class", "")
    return is_anchor_sign or "hidden" in attributes or attributes.get("role") in UNREAD_ROLES


def text_of_markup(chunks: Iterable[str], unread: set[str]) -> Iterator[str]:
    from lxml import etree

    page = PageText(unread)
    parser = etree.HTMLParser(target=page, encoding="utf-8", huge_tree=True)
    for chunk in chunks:
        parser.feed(chunk.encode())
        yield page.take()
    parser.close()
    yield page.take()


def is_page(file: DataFile) -> bool:
    """A template is source code, whatever its name."""
    if file.suffix in (".html", ".htm", ".xhtml"):
        return not TEMPLATE_START.match(file.start())
    return not file.suffix and bool(PAGE_START.match(file.start()))


def page_text(file: DataFile, codec: Any, unread: set[str] = UNREAD) -> Iterator[str]:
    """A page may state its encoding, which counts unless the user has named one."""
    declared = DECLARED_ENCODING.search(file.start()[:2048])
    if declared and codec.codec_info.name == "utf-8" and not declared[1].lower().startswith(b"utf"):
        codec = webencodings.lookup(declared[1].decode()) or codec
    return text_of_markup(file.text(codec), unread)


def epub_text(file: DataFile) -> Iterator[str]:
    """The chapters in the order of reading. Each repeats the book's title, which is left out."""
    from lxml import etree

    with file.open_seekable() as raw:
        book = checked_zip(file.name, raw)

        def index(name: str) -> Any:
            check_unpacked_size(file.name, book.getinfo(name).file_size, limits.ROW_CHARACTERS)
            return etree.fromstring(book.read(name), etree.XMLParser(resolve_entities=False))

        package_name = index("META-INF/container.xml").find(".//{*}rootfile").get("full-path")
        package = index(package_name)
        items = {item.get("id"): item for item in package.iterfind(".//{*}manifest/{*}item")}
        for identifier in dict.fromkeys(it.get("idref") for it in package.iterfind(".//{*}spine/{*}itemref")):
            item = items[identifier]
            if "html" in item.get("media-type", "html"):
                name = posixpath.normpath(posixpath.join(posixpath.dirname(package_name), unquote(item.get("href"))))
                chapter = DataFile(f"{file.name}/{name}", partial(book.open, name))
                pieces = filter(None, page_text(chapter, webencodings.UTF8, UNREAD | {"title"}))
                if first := next(pieces, None):
                    yield from itertools.chain([first], pieces, ["\n\n"])
