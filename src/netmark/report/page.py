"""The report as one HTML page that needs no other file and runs no script."""

import math

from jinja2 import Environment, PackageLoader, StrictUndefined

from netmark import records, stats
from netmark.records import Audit
from netmark.report import charts, groups, words


def render(whole: Audit) -> str:
    audit = groups.removals(whole)
    environment = Environment(
        loader=PackageLoader("netmark.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(words=words, charts=charts, groups=groups, records=records, stats=stats, math=math)
    results = [record.result for record in audit.attacks if record.result]
    verdicts = [audit.marked.verdict, *(result.marked.verdict for result in results)]
    return environment.get_template("page.html").render(
        audit=audit,
        accusations=[record for record in whole.attacks if record.accuses],
        tone=_tone(audit),
        margin=_margin(audit.marked.accuracy, audit.held_out),
        curves=[record for record in audit.attacks if charts.stages(record)],
        has_recall=any(verdict.recall is not None for verdict in verdicts),
        has_stage=any(result.at is not None for result in results),
        has_control=any(result.control for result in results),
    )


def _tone(audit: Audit) -> str:
    if audit.marked.verdict.outcome != "detected" or audit.cheapest_win:
        return "bad"
    return "good" if any(record.result for record in audit.attacks) else "unsure"


def _margin(accuracy: float, images: int) -> float:
    """Half the width of Wilson's 95% interval, in points. It stays above zero at a perfect score."""
    z = 1.96
    return 100 * z * math.sqrt(images * accuracy * (1 - accuracy) + z * z / 4) / (images + z * z)
