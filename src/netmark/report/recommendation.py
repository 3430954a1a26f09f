"""A recommendation's report, drawn from its record alone."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from netmark import files, records
from netmark.report import advice, words
from netmark.report.advice import Recommendation
from netmark.report.sheet import _inert

FILES = ("report.html", "results.csv")
COLUMNS = (
    *("scheme", "standing", "key", "round", "attack", "ranked", "category", "status"),
    *("cost", "price", "log10_p", "recall", "seconds", "message"),
)


def write(result: Recommendation, out: files.PathLike) -> None:
    # A file name in the command may hold bytes that are not text.
    for name, text in zip(FILES, (page(result), sheet(result)), strict=True):
        files.write(Path(out, name), text.encode(errors="replace"))


def page(result: Recommendation) -> str:
    environment = Environment(loader=PackageLoader("netmark.report"), autoescape=True, undefined=StrictUndefined)
    template = environment.get_template("recommendation.html")
    return template.render(result=result, words=words, advice=advice, records=records)


def sheet(result: Recommendation) -> str:
    """A row for each key's embedding and for each attack on it, and one for each thing that was not tried."""
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS)
    writer.writeheader()
    writer.writerows({name: _inert(cell) for name, cell in row.items()} for row in _rows(result))
    return text.getvalue()


def _rows(result: Recommendation) -> Iterator[dict[str, object]]:
    standings = {each.scheme: each.status for each in result.standings} | dict.fromkeys(result.dropped, "dropped")
    for trial in result.trials:
        standing = standings.get(trial.scheme, "untried")
        key = {"scheme": trial.scheme, "standing": standing, "key": trial.number, "round": trial.round}
        if trial.failure:
            yield key | {"attack": "none", "status": "failed", "message": trial.failure}
            continue
        yield key | {"attack": "none", "status": "marked"} | trial.model_dump(include={"cost", "log10_p", "seconds"})
        for blow in trial.blows:
            ran = blow.status != "not-applicable"
            ranked = ran and blow.attack in result.attacks
            yield key | blow.model_dump() | {"price": blow.price if ran else None, "ranked": ranked}
    for scheme, reason in result.dropped.items():
        yield {"scheme": scheme, "standing": "dropped", "status": "dropped", "message": reason}
    yield from ({"scheme": scheme, "standing": "untried", "status": "untried"} for scheme in result.untried_schemes)
    yield from ({"attack": attack, "status": "untried"} for attack in result.untried_attacks)
