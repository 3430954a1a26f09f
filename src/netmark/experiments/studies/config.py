"""Reading a study file, and knowing a finished study again without planning it, which would import torch.

The file's form is checked here, and its methods' names and options when it is planned.
"""

import math
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BeforeValidator, Field, JsonValue, StrictInt, StringConstraints

from netmark.core import files
from netmark.core.errors import NetmarkError, first_line, unknown
from netmark.core.options import Options, field_name
from netmark.core.records import Details, Record
from netmark.core.trials import Summary
from netmark.experiments.steps import StepFolder, digest
from netmark.report.study import FILES

MAX_BYTES = 2**20
MAX_CELLS = 200_000

T = TypeVar("T")
Several = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Name = Annotated[Text, StringConstraints(to_lower=True)]


class Grid(Options):
    """Every combination of its lists is a cell."""

    data: Several[Text] = Field([])
    archs: Several[Text] = Field([])
    schemes: Several[JsonValue] = Field([])
    sizes: Several[JsonValue] = Field([])
    embeddings: Several[Name] = Field(["pretrained"], min_length=1)
    attacks: Several[JsonValue] = Field([])
    suites: Several[Name] = Field([])
    seeds: Several[Annotated[StrictInt, Field(ge=0, lt=2**32)]] = Field([0], min_length=1)
    shared_victim: bool = False
    """Whether the first seed's model serves all seeds, which then differ only in the key and the thief."""
    recipe: Name = "fast"
    train: Details = Field({})
    aux: Text | None = None
    share: float = Field(0.5, gt=0, lt=1)
    controls: bool = True
    escalate: bool = True


class StudyHeader(Options):
    format: Literal[1] = 1
    title: Text | None = None
    note: str = ""
    paths: dict[str, Text] = Field({})
    grid: Several[dict[str, Any]] = Field([{}], min_length=1)


class StudyConfig(NamedTuple):
    file: Path
    header: StudyHeader
    grids: list[Grid]
    own: list[set[str]]
    """The keys that each grid sets itself. It takes the others from the top of the file."""

    def place(self, grid: int, key: str, entry: int | None = None) -> str:
        table = f"[[grid]] {grid + 1}, " if key in self.own[grid] else ""
        return f"{self.file}, {table}{key}" + ("" if entry is None else f", entry {entry + 1}")


@contextmanager
def at(place: object) -> Iterator[None]:
    try:
        yield
    except NetmarkError as error:
        raise NetmarkError(f"{place}: {error}") from None


def read(file: Path) -> StudyConfig:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"It is larger than the limit of {MAX_BYTES // 2**20} MiB")
        content = tomllib.loads(file.read_text("utf-8-sig"))
    except (ValueError, OSError, RecursionError) as error:
        raise NetmarkError(f"Cannot use {file}, which should be TOML in UTF-8. {first_line(error)}.") from None
    with at(file):
        top = keyed(content)
        for name in top:
            if name not in StudyHeader.model_fields | Grid.model_fields:
                raise unknown("key", name, StudyHeader.model_fields | Grid.model_fields)
        header = StudyHeader.parse({name: top.pop(name) for name in StudyHeader.model_fields if name in top})
        Grid.parse(top)
    grids, own, cells = [], [], 0
    for number, table in enumerate(header.grid, 1):
        with at(f"{file}, [[grid]] {number}" if table else file):
            grids.append(grid := Grid.parse(top | keyed(table)))
            own.append(set(keyed(table)))
            for name in ("data", "archs", "schemes"):
                if not getattr(grid, name):
                    raise NetmarkError(f"`{name}` is missing or empty. Name at least one, above any [table].")
        with at(file):
            check_size(cells := cells + _fewest_cells(grid))
    return StudyConfig(file, header, grids, own)


def check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise NetmarkError(f"The study has {cells:,} cells or more, and the limit is {MAX_CELLS:,}. Split it.")


def _fewest_cells(grid: Grid) -> int:
    """Counted without expanding any sweep, which every grid that inherits it would do again."""

    def swept(entries: list[JsonValue]) -> int:
        tables = (entry.values() if isinstance(entry, dict) else () for entry in entries)
        return sum(math.prod(len(value) or 1 for value in table if isinstance(value, list)) for table in tables)

    models = len(grid.data) * len(grid.archs) * len(grid.seeds) * swept(grid.schemes)
    return max(models * max(1, swept(grid.attacks) + len(grid.suites)), len(grid.sizes), len(grid.embeddings))


def keyed(table: Mapping[str, Any]) -> dict[str, Any]:
    found = {field_name(name): value for name, value in table.items()}
    if len(found) < len(table):
        raise NetmarkError("A key is given twice, in two spellings. Keep one.")
    return found


class _Finished(Record):
    request: str
    watched: dict[str, str]
    summary: Summary


def request(config: StudyConfig, pointed: Mapping[str, str], folder: StepFolder) -> str:
    """All that a plan depends on, but the data's content."""
    homes = [config.file.absolute().parent, Path(os.environ.get("NETMARK_DATA") or config.file).expanduser()]
    names = {name for grid in config.grids for name in (*grid.data, grid.aux or "") if name}
    return digest(
        [config.file.stem, config.header.model_dump(), [grid.model_dump() for grid in config.grids]],
        {name: str(Path(path).expanduser().absolute()) for name, path in pointed.items()},
        [str(folder.root), str(homes[0]), sorted(name for name in names if (homes[0] / name).exists())],
        sorted(map(str, homes[1].glob("*"))),
        _state(str(Path(__file__).parents[2])),
    )


def finished(folder: StepFolder, asked: str) -> Summary | None:
    with suppress(OSError, ValueError):
        noted = _Finished.model_validate_json((folder.private / "finished.json").read_bytes())
        if noted.request == asked and noted.watched == states(noted.watched):
            return noted.summary.model_copy(update={"ran": 0})
    return None


def note_finished(
    folder: StepFolder, asked: str, data: dict[str, str], schemes_and_attacks: set[str], summary: Summary
) -> None:
    """Nothing is written where a change could go unseen: in the files behind a list, or in another package's code."""
    foreign = {point.name for kind in ("schemes", "attacks") for point in entry_points(group=f"netmark.{kind}")}
    lists = any(Path(path).suffix.lower() in (".csv", ".tsv", ".txt") for path in data)
    if summary.failed or lists or foreign & schemes_and_attacks:
        return
    watched = data | states([*(str(folder.root / name) for name in FILES), str(folder.private / "steps")])
    noted = _Finished(request=asked, watched=watched, summary=summary)
    files.write(folder.private / "finished.json", noted.model_dump_json().encode())


def states(paths: Iterable[str]) -> dict[str, str]:
    return {path: _state(path) for path in paths}


def _state(path: str) -> str:
    """Changes when a file at or under the path is added, removed or written."""
    found = [Path(path)]
    for parent, folders, names in os.walk(path, followlinks=True):
        folders[:] = sorted(name for name in folders if name != "__pycache__" and not name.startswith("."))
        found += [Path(parent, name) for name in sorted(names)]
    stats = ((str(file), file.stat()) for file in found if file.is_file())
    return digest([(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats])
