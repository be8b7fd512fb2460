"""Put the page together. Its summary covers every group; only the searchable table is ever cut."""

from collections.abc import Iterable
from functools import cache
from html import escape
from importlib.resources import files
from string import Template

import numpy as np
import pyarrow.compute as pc

from mlflow_spark_groups.report import charts
from mlflow_spark_groups.report.groups import LONGEST_TEXT, STATUSES, Groups, flags, number
from mlflow_spark_groups.report.listing import EVERY_ROW, page_data

SHOWN = 8


def page(groups: Groups, facts: dict[str, str]) -> str:
    """The whole of report.html."""
    data, listed = page_data(groups)
    left_out = (
        f"This table lists {listed:,} of {len(groups.table):,} rows: failures, the worst groups and "
        f"fallbacks. The summary above covers every group, and in Python {EVERY_ROW}."
    )
    title = f"Models by {', '.join(groups.keys)}" if groups.keys else "One model"
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=_asset("page.js"),
        title=escape(title),
        facts="".join(
            f"<div><dt>{escape(label)}</dt><dd>{escape(_short(text))}</dd></div>"
            for label, text in facts.items()
        ),
        counts=_counts(groups),
        sections="".join([*_charts(groups), _worst(groups), _failures(groups), *_tallies(groups)]),
        left_out=_note(left_out) if listed < len(groups.table) else "",
        data=data,
    )


@cache
def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _counts(groups: Groups) -> str:
    own = groups.is_group
    tiles = [("", f"{own.sum():,}", "groups")]
    for status in STATUSES:
        count = (groups.status[status] & own).sum()
        tiles.append((status if count else "none", f"{count:,}", status))
    scores = groups.score[own & np.isfinite(groups.score)]
    if len(scores):
        tiles.append(("", number(np.median(scores)), f"median {groups.headline}"))
    others = {
        "fallback models": (~own & groups.status["ok"]).sum(),
        "rows": np.nansum(groups.rows[own]),
        "with no target": pc.sum(groups.table["unlabelled_rows"].filter(own)).as_py(),
        "groups sampled": (flags(groups.table["sampled"]) & own).sum(),
    }
    tiles += [("", f"{count:,.0f}", label) for label, count in others.items() if count]
    return "".join(f'<li class="{kind}"><b>{value}</b> {escape(label)}</li>' for kind, value, label in tiles)


def _charts(groups: Groups) -> Iterable[str]:
    scored = groups.is_group & np.isfinite(groups.score)
    if scored.sum() < 2:
        return
    scores, rejected, rows = groups.score[scored], groups.status["rejected"][scored], groups.rows[scored]
    limits, metric = charts.span(scores), groups.headline
    notes = {
        "beyond the axis, drawn at its edge": ((scores < limits[0]) | (scores > limits[1])).sum(),
        f"with no {metric}": (groups.is_group & ~scored).sum(),
    }
    note = "; ".join(f"{count:,} {what}" for what, count in notes.items() if count)
    better = "Lower" if groups.lower_is_better else "Higher"
    chart = charts.histogram(scores, rejected, limits, metric)
    yield _section(f"Distribution of {metric}", chart + _note(f"{better} is better. {note}{note and '.'}"))
    sized = rows > 0
    if sized.any():
        chart = charts.against_size(scores[sized], rows[sized], rejected[sized], limits, metric)
        legend = "Darker dots hold more groups. The line is the median."
        yield _section(f"{metric} against group size", chart + _note(legend))


def _worst(groups: Groups) -> str:
    worst = groups.worst(groups.is_group & ~np.isnan(groups.score), SHOWN)
    if len(worst) < 2:
        return ""
    statuses = groups.table["status"].take(worst).to_pylist()
    lines = [
        [
            _cell(label),
            f'<td><span class="status {escape(status)}">{escape(status)}</span></td>',
            _figure("" if np.isnan(rows) else f"{rows:,.0f}"),
            _figure(number(score)),
        ]
        for label, status, rows, score in zip(
            groups.labels(worst), statuses, groups.rows[worst], groups.score[worst], strict=True
        )
    ]
    heads = [_cell(" / ".join(groups.keys), "th"), _cell("status", "th")]
    heads += [_figure("rows", "th"), _figure(groups.headline, "th")]
    return _section("Worst groups", _table([heads, *lines]))


def _failures(groups: Groups) -> str:
    causes = groups.causes(SHOWN)
    if not causes:
        return ""
    lines = []
    for message, members in causes:
        examples = ", ".join(groups.labels(members[:3])) + (", …" if len(members) > 3 else "")
        cause = f"<td>{escape(message)}<small>{escape(examples)}</small></td>"
        lines.append([_figure(f"{len(members):,}"), cause])
    body = _table(lines) + _others(groups.failing.sum() - sum(len(members) for _, members in causes))
    if kept := (groups.failing & groups.status["ok"]).sum():
        body += _note(f"In {kept:,} of these a refit failed, and the earlier model still answers.")
    return _section("Failures by cause", body)


def _tallies(groups: Groups) -> Iterable[str]:
    for name, title, least in (
        ("candidate", "Winning candidates", 1),
        ("origin", "Where the models came from", 2),
        ("not_compiled", "Not compiled: these score through their own predict", 1),
    ):
        tally = list(groups.tally(name, groups.is_group & groups.status["ok"]).items())
        if len(tally) >= least:
            lines = [[_figure(f"{count:,}"), _cell(_short(text))] for text, count in tally[:SHOWN]]
            yield _section(title, _table(lines) + _others(sum(count for _, count in tally[SHOWN:])))


def _others(count: int) -> str:
    return _note(f"And {count:,} of other kinds.") if count else ""


def _short(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + "…"


def _section(title: str, body: str) -> str:
    return f"<section><h2>{escape(title)}</h2>{body}</section>"


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _table(lines: list[list[str]]) -> str:
    return "<table>" + "".join(f"<tr>{''.join(cells)}</tr>" for cells in lines) + "</table>"


def _cell(text: str, tag: str = "td") -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def _figure(text: str, tag: str = "td") -> str:
    return f'<{tag} class="number">{escape(text)}</{tag}>'
