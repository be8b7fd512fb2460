"""The results as Markdown."""

from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
START, END = "<!-- python -m benchmarks --page writes from here -->", "<!-- to here -->"
SECTIONS = {
    "training": "Training with default parameters",
    "shapes": "Training other shapes",
    "scoring": "Scoring on Spark",
    "small": "Small jobs",
    "native": "Without Spark",
    "forecasting": "Forecasting",
    "networks": "Networks",
    "storage": "Storage",
    "sparkml": "Spark ML",
    "mleap": "MLeap",
    "scale": "Millions of groups",
}
HEADER = "| Job | Shape | Peer | Ours | Peer's | Peer / ours | Target | |\n|---|---|---|--:|--:|--:|--:|---|"


def machine(facts):
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return f"{facts['cores']} cores of {facts['processor']}, {facts['memory_gib']} GiB; {versions}."


def _amount(value, unit):
    if unit != "s":
        return f"{value:,.0f} {unit}"
    scale, name = (1, "s") if value >= 0.1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{_figure(value * scale)} {name}"


def _figure(value):
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def line(row, judged=True):
    """Targets are for the full sizes, so a quick run is not judged."""
    if row.error:
        cells = [row.job, row.error.replace("|", "/"), *[""] * 5, "FAILED"]
    else:
        amounts = [_amount(value, row.unit) for value in (row.ours, row.theirs)]
        target = "" if row.target is None else _figure(row.target)
        cells = [row.job, row.shape, row.peer, *amounts, _figure(row.ratio), target, row.verdict * judged]
    return f"| {' | '.join(cells)} |"


def markdown(results):
    """The sections in order. The machine is named wherever it is not that of the section before."""
    parts, last = [], None
    for name in (name for name in SECTIONS if name in results):
        parts.append(f"### {SECTIONS[name]}")
        if last != (last := machine(results[name]["machine"])):
            parts.append(f"Measured, from here on, on {last}")
        parts.append("\n".join([HEADER, *map(line, results[name]["rows"])]))
    return "\n\n".join(parts)


def rewrite(page, results):
    text = page.read_text()
    before, after = text[: text.index(START)], text[text.index(END) :]
    page.write_text(f"{before}{START}\n\n{markdown(results)}\n\n{after}")
