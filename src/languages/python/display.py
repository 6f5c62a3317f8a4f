"""What a cell shows: each thing as a bundle of MIME types, by the `_repr_*_` methods that Jupyter defines."""

from __future__ import annotations

import binascii
import itertools
import json
import os
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    Bundle = dict[str, Any]

# As in cell.rs.
MAX_BYTES = 16 << 20
MAX_ITEMS = 1000
METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/pdf": "_repr_pdf_",
    "application/json": "_repr_json_",
}


class Screen:
    def __init__(
        self, lines: list[bytes], represent: Callable[[object], str], more: Callable[[object], Bundle]
    ) -> None:
        # The notebook empties this after each cell.
        self.lines = lines
        self.represent = represent
        # A thing's forms beside Jupyter's.
        self.more = more
        self.size = 0
        self.places: dict[object, int] = {}
        self.clear_at_next = False

    def display(self, *things: Any, raw: bool = False, display_id: object = None, **_: object) -> Handle | None:
        """Takes the arguments of IPython's `display`."""
        display_id = object() if display_id is True else display_id
        for thing in things:
            self.publish(thing if raw else self.bundle(thing, self.represent(thing)), display_id)
        return Handle(self, display_id) if display_id else None

    def clear(self, wait: bool = False) -> None:
        self.clear_at_next = wait
        if not wait:
            self.lines.clear()

    def publish(self, bundle: Bundle, display_id: object = None) -> None:
        """Adds a bundle, or replaces the one that this cell has shown under the same id."""
        if self.clear_at_next:
            self.clear()
        if not self.lines:
            self.size, self.places = 0, {}
        place = self.places.get(display_id, len(self.lines))
        if place > MAX_ITEMS or not bundle:
            return
        replaced = sum(map(len, self.lines[place : place + 1]))
        # One more than the most, so that the server warns of those left out.
        line = encode(bundle, MAX_BYTES - self.size + replaced)
        self.lines[place : place + 1] = [line]
        self.size += len(line) - replaced
        if display_id:
            self.places[display_id] = place

    def encode_last(self, bundle: Bundle) -> bytes:
        """The value always has room for a short text."""
        return encode(bundle, max(MAX_BYTES - (self.size if self.lines else 0), 1 << 16))

    def bundle(self, thing: Any, text: str) -> Bundle:
        bundle = plotly_bundle(thing)
        # A class has its instances' methods, and a mock claims to have every method.
        if not bundle and not isinstance(thing, type):
            bundle.update(ask(thing, "_repr_mimebundle_", include=None, exclude=None) or {})
            for mime, method in METHODS.items():
                if mime not in bundle and not (mime == "image/jpeg" and "image/png" in bundle):
                    if (data := ask(thing, method)) is not None:
                        bundle[mime] = data
        return {**self.more(thing), **bundle, "text/plain": text}


class Handle:
    """Replaces what `display` showed."""

    def __init__(self, screen: Screen, display_id: object) -> None:
        self.screen, self.display_id = screen, display_id

    def update(self, thing: object, **options: Any) -> None:
        self.screen.display(thing, display_id=self.display_id, **options)

    display = update


def ask(thing: object, method: str, **arguments: object) -> Any:
    """One form of a thing. A method that fails costs only that form."""
    if not hasattr(type(thing), method):
        return None
    try:
        data = getattr(thing, method)(**arguments)
        # The second of a pair is metadata.
        data = data[0] if isinstance(data, tuple) else data
        return dict(data) if arguments and data is not None else data
    except NotImplementedError:
        return None
    except Exception as error:
        warnings.warn_explicit(f"{type(thing).__name__}.{method} failed: {error!r}", UserWarning, "display", 0)
        return None


def plotly_bundle(figure: Any) -> Bundle:
    """Empty unless it is one of plotly's figures. That is also saved, as a page that a person can open."""
    if not isinstance(figure, getattr(sys.modules.get("plotly.basedatatypes"), "BaseFigure", ())):
        return {}
    io: Any = __import__("plotly.io").io
    if not os.statvfs("/sandbox").f_flag & os.ST_RDONLY:
        names = (f"/sandbox/figure-{number}.html" for number in itertools.count(1))
        io.write_html(figure, next(name for name in names if not os.path.lexists(name)), include_plotlyjs="cdn")
    return {
        "application/vnd.plotly.v1+json": json.loads(io.to_json(figure)),
        "text/html": io.to_html(figure, include_plotlyjs="cdn", full_html=False),
    }


def encode(bundle: Bundle, room: int) -> bytes:
    """A line of JSON, without the forms that are not data or do not fit."""
    fields, left_out = [], []
    for mime, data in sorted(bundle.items(), key=lambda item: item[0] != "text/plain"):
        if isinstance(data, bytes):
            is_text = mime.startswith("text/") or mime.endswith("+xml")
            data = data.decode(errors="replace") if is_text else binascii.b2a_base64(data, newline=False).decode()
        try:
            field = json.dumps({mime: data}, ensure_ascii=False, allow_nan=False)[1:-1].encode(errors="replace")
        except (TypeError, ValueError, RecursionError):
            continue
        if len(field) > room:
            left_out.append(mime)
        else:
            room -= len(field)
            fields.append(field)
    if left_out:
        print(f"nscell: a cell can show {MAX_BYTES >> 20} MiB; left out: {', '.join(left_out)}", file=sys.stderr)
    return b"{%s}" % b",".join(fields)
