"""What verifications and audits found. Records hold no key material, and reports are drawn from them alone."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue, computed_field

from netmark import stats

Outcome = Literal["detected", "not-detected", "inconclusive"]
Basis = Literal["exact", "calibrated"]
Details = dict[str, JsonValue]

AFFORDABLE_POINTS = 5.0
"""The most accuracy, in points, that an attack may cost and still count as a win."""
PAPER_RECALL = 0.8
"""Lee et al. call a watermark removed when recall falls under this."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Verdict(Record):
    """Whether a suspect derives from the marked model, and how strong the evidence is."""

    outcome: Outcome
    log10_p: float
    basis: Basis
    alpha: float
    """The level at which the outcome was decided."""
    queries: int
    scheme: str
    message: str
    recipients: list[str] = []
    recall: float | None = None
    """The share of triggers answered with the key's label. None for a scheme without triggers."""
    control_recall: float | None = None
    """The recall of the owner's model before marking. None where it was marked from scratch."""
    details: Details = {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def bits(self) -> float:
        return stats.bits(self.log10_p)


class Score(Record):
    """One model, measured."""

    accuracy: float
    cost: float
    """Points of accuracy lost against the model that was attacked."""
    verdict: Verdict

    @property
    def affordable(self) -> bool:
        return self.cost <= AFFORDABLE_POINTS + 1e-9


class Point(Record):
    """One stage of an attack (a pruning rate, an epoch), on the marked model and on the unmarked control."""

    at: float | None
    marked: Score
    control: Score | None = None
    details: Details = {}


class AttackRecord(Record):
    """One line of a suite."""

    label: str
    attack: str
    options: Details
    axis: str | None = None
    """What `Point.at` counts, such as "pruning rate" or "epoch". None for an attack with one stage."""
    curve: list[Point] = []
    result: Point | None = None
    """The stage that serves the thief best. None where the attack could not apply."""
    not_applicable: str | None = None
    seconds: float = 0.0

    @property
    def accuses(self) -> bool:
        """Such an attack leaves the model alone, so that the mark's survival means nothing."""
        return self.attack == "false-claim"

    @property
    def wins(self) -> bool:
        score = self.result and self.result.marked
        return bool(score and score.affordable and score.verdict.outcome != "detected")

    @property
    def wins_by_recall(self) -> bool | None:
        """The rule of Lee et al. None where there is no recall to judge by."""
        if self.result is None or self.result.marked.verdict.recall is None:
            return None
        return self.result.marked.affordable and self.result.marked.verdict.recall < PAPER_RECALL

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Literal["survived", "removed", "too-costly", "not-applicable"]:
        """What became of the mark. `too-costly`: it is gone, but so are more than 5 points of accuracy."""
        if self.result is None:
            return "not-applicable"
        if self.result.marked.verdict.outcome == "detected":
            return "survived"
        return "removed" if self.wins else "too-costly"


class Audit(Record):
    """A marked model under a suite of attacks."""

    format: Literal[1] = 1
    model: str
    scheme: str
    data: str
    suite: str
    suite_version: int
    thief: str
    """The thief's data in words, with any stand-in named."""
    control_source: str
    """Where the unmarked control came from, in words."""
    held_out: int
    """How many images each accuracy was measured on."""
    marked: Score
    control: Score
    attacks: list[AttackRecord]
    triggers: list[str] = []
    """Base64 PNGs of some triggers. Empty unless the owner asked for them."""
    seconds: float = 0.0

    @property
    def cheapest_win(self) -> AttackRecord | None:
        wins = [
            (record.result.marked.cost, n) for n, record in enumerate(self.attacks) if record.result and record.wins
        ]
        return self.attacks[min(wins)[1]] if wins else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def conclusion(self) -> str:
        """The worst case, in a plain sentence."""
        if self.marked.verdict.outcome != "detected":
            return "The mark is not detected in this model even before any attack."
        removals = [record for record in self.attacks if not record.accuses]
        ran = [record for record in removals if record.result]
        skipped = len(removals) - len(ran)
        rest = f" {skipped} more could not be applied." if skipped else ""
        if (win := self.cheapest_win) and win.result:
            cost = win.result.marked.cost
            price = f"{cost:.2f} points of accuracy" if cost > 0 else "no accuracy"
            count = sum(record.wins for record in ran)
            return (
                f"A thief can remove this mark: {count} of {len(ran)} attacks won, "
                f"and the cheapest, {win.label}, cost {price}.{rest}"
            )
        if not ran:
            return "No attack in this suite could be applied, so the mark is untested."
        return (
            f"No attack removed the mark at a cost of {AFFORDABLE_POINTS:g} points of accuracy or less, "
            f"out of {len(ran)} tried.{rest}"
        )
