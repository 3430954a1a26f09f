"""A finished study as one Markdown table: for each attack and victim, the weakest evidence among the keys."""

import argparse
from collections import defaultdict
from pathlib import Path

from common import table

from netmark.core.records import AttackRecord
from netmark.core.trials import Study


def cell(records: list[AttackRecord]) -> str:
    """-log10 p, the keys that were detected, and the share of her gain that the thief kept. Bold where she wins."""
    scores = [record.result.marked for record in records if record.result]
    if not scores:
        return ""
    worst = max(scores, key=lambda score: score.verdict.log10_p)
    worth = f"{worst.accuracy:.1%}" if worst.kept is None else f"keeps {worst.kept:.0%}"
    text = f"{-worst.verdict.log10_p:z.0f}; {sum(score.detected for score in scores)} of {len(scores)}; {worth}"
    if any(record.wins for record in records):
        return f"**{text}**"
    return text if all(score.detected for score in scores) else f"*{text}*"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="the study's folder")
    trials = Study.model_validate_json((parser.parse_args().study / "study.json").read_bytes()).trials
    found = defaultdict[str, defaultdict[str, list[AttackRecord]]](lambda: defaultdict(list))
    for trial in trials:
        for record in trial.attacks:
            found[record.label][f"{trial.setup.arch} on {trial.setup.data}"].append(record)
    victims = [*dict.fromkeys(victim for row in found.values() for victim in row)]
    table(["", *victims], ([label, *(cell(row[victim]) for victim in victims)] for label, row in found.items()))
    gaps = {victim: records[0].gap for row in found.values() for victim, records in row.items() if records}
    table(
        ["", "Stolen", "The thief alone"],
        ([name, f"{g.stolen:.1%}", f"{g.alone:.1%}"] for name, g in gaps.items() if g),
    )


if __name__ == "__main__":
    main()
