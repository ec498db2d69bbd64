"""A page is built as a tree and written by the standard library, so every string is escaped."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

type Content = Element | str | Iterable[Content] | None

_ROWS_UNFOLDED = 20
_FEWEST_FOLDED = 4


def tag(name: str, /, *content: Content, **attributes: object) -> Element:
    """In an attribute's name an underscore is a dash, and one at the end is dropped."""
    element = Element(name)
    for key, value in attributes.items():
        if value is not None:
            element.set(key.rstrip("_").replace("_", "-"), _visible(str(value)))
    _fill(element, content)
    return element


def document(title: str, style: str, *content: Content) -> str:
    """The browser is told to run nothing and fetch nothing, and to apply this one style sheet."""
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    sheet = Element("style")
    sheet.text = style
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        sheet,
    )
    page = tag("html", head, tag("body", *content), lang="en")
    return f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n"


def table(
    columns: Sequence[tuple[Content, str]],
    rows: Sequence[Sequence[Content]],
    noun: str,
    unfolded: int = _ROWS_UNFOLDED,
) -> Content:
    """Each column is a heading and a CSS class. A long table's later rows are folded away."""

    def part(rows: Sequence[Sequence[Content]]) -> Element:
        head = tag("tr", (tag("th", text, class_=kind, scope="col") for text, kind in columns))
        body = (
            tag(
                "tr",
                (
                    tag("td", cell, class_=kind)
                    for cell, (_, kind) in zip(row, columns, strict=True)
                ),
            )
            for row in rows
        )
        return tag("table", tag("thead", head), tag("tbody", body))

    if len(rows) < unfolded + _FEWEST_FOLDED:
        return part(rows)
    rest = rows[unfolded:]
    return part(rows[:unfolded]), tag(
        "details", tag("summary", f"{len(rest):,} more {noun}"), part(rest)
    )


def _fill(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str) and len(element):
        element[-1].tail = (element[-1].tail or "") + _visible(content)
    elif isinstance(content, str):
        element.text = (element.text or "") + _visible(content)
    elif content is not None:
        for each in content:
            _fill(element, each)


def _visible(text: str) -> str:
    """An unseen character could reverse the text after it, or make two names look alike."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in text)
