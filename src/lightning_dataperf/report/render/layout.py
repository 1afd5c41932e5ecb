"""What our HTML pages are made of. A page needs no other file, no network and no script."""

import re
from collections.abc import Sequence
from importlib import resources

from lightning_dataperf.report.render.charts import text
from lightning_dataperf.report.render.tables import Section

_ALARMS = ("WORSE", "DRIFTS", "better, DRIFTS")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def document(title: str, parts: Sequence[str]) -> str:
    style = resources.files("lightning_dataperf.report.render").joinpath("page.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>dataperf: {text(title)}</title>\n<style>\n{style}</style></head>\n<body>\n"
        + "\n".join(filter(None, parts))
        + "\n</body></html>\n"
    )


def section(key: str, content: Section, above: str = "", bars: Sequence[str] = ()) -> str:
    if len(content.rows) < 2:
        return ""
    return f'<section id="{text(key)}"><h2>{text(content.title)}</h2>{above}{table(content, bars)}</section>'


def table(content: Section, bars: Sequence[str] = ()) -> str:
    """`bars` go in the second column, one to a row."""
    lines, last = [], len(content.rows[0]) - 1
    for number, row in enumerate(content.rows):
        tag = "td" if number else "th"
        kinds = [
            ("words last" if column == last else "words") if column in content.left else ""
            for column in range(len(row))
        ]
        if last in content.left and row[last].startswith(_ALARMS):
            kinds[last] += " alarm"
        cells = [f'<{tag} class="{kind}">{text(cell)}</{tag}>' for kind, cell in zip(kinds, row, strict=True)]
        if bars:
            cells.insert(1, f"<{tag}>{bars[number - 1] if number else ''}</{tag}>")
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return f'<div class="wide"><table>{"".join(lines)}</table></div>'


def prose(words: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", text(words))
