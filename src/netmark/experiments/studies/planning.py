"""From a study file to its steps. Every name and option is checked here, before anything runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import Field, JsonValue
from torch import nn

from netmark.attacks.common.chain import resolved
from netmark.attacks.common.suites import SUITES, Line, suited
from netmark.core import files, progress, registry
from netmark.core.catalogue import PRETRAINED, architectures, datasets, known_as, local_copy, presets
from netmark.core.errors import NetmarkError, unknown
from netmark.core.modality import load_data, load_inputs, modality_of
from netmark.core.records import Details, Record
from netmark.core.samples import Data, Shape, describe
from netmark.core.trials import Setup
from netmark.experiments.steps import FORMAT, Step, StepFolder, digest
from netmark.experiments.studies.config import StudyConfig, at, check_size, keyed
from netmark.experiments.trial import attack_digest, data_digest, tensor_digest
from netmark.models.building import NAMED, network
from netmark.models.description import read
from netmark.models.libraries import LIBRARIES
from netmark.models.wrapping import wrappers_of
from netmark.report import words
from netmark.schemes import Scheme
from netmark.training import Recipe
from netmark.training.tuning import adjusted

EMBEDDINGS = "scratch", "pretrained"

_EXAMPLES = 128


class DataSource(Record):
    """A data set, or a set of samples."""

    name: str
    where: str
    """What the loader takes: an absolute path, or a name."""
    digest: str
    train: int
    test: int
    shape: tuple[int, ...]
    classes: int
    details: Details = Field({}, exclude=True)

    @property
    def noun(self) -> str:
        """Also the name of the option in which a scheme takes inputs of the user's own."""
        return modality_of(self.shape).noun


class StudyStep(Step):
    data: DataSource
    arch: str
    seed: int
    victim: int
    """The seed of the unmarked model, and of the thief's own."""
    recipe: Details
    scheme: str = ""
    options: Details = {}  # noqa: RUF012
    aux: DataSource | None = None
    share: float = 0.5
    escalate: bool = True


class Sources:
    """The data that a study names: where it lies, and a digest of its content."""

    def __init__(self, config: StudyConfig, pointed: Mapping[str, str], folder: StepFolder, dry: bool) -> None:
        self.home, self.folder, self.dry = config.file.absolute().parent, folder, dry
        self.paths = {_plain(name): _located(path, self.home) for name, path in config.header.paths.items()}
        self.paths |= {_plain(name): _located(path, Path.cwd()) for name, path in pointed.items()}
        self.pointed, self.used = pointed, set[str]()
        self.found: dict[tuple[str, Shape | None], DataSource] = {}
        self.examples: dict[str, Data] = {}
        """By digest, a little of each data set whose models cannot be made from a shape alone."""

    def get(self, name: str, like: DataSource | None = None) -> DataSource:
        """Labelled data, or plain samples in the form of those that they are to be `like`."""
        self.used.add(name := _plain(name))
        if (name, shape := like.shape if like else None) not in self.found:
            self.found[name, shape] = self._read(name, shape, like.details if like else {})
        return self.found[name, shape]

    def untrained(self, arch: str, data: DataSource) -> nn.Module:
        """For checking and timing."""
        if examples := self.examples.get(data.digest):
            description = read(arch).but(classes=examples.classes)
            if (created := wrappers_of(modality_of(data.shape)).created(description, examples)) is not None:
                return created
        return network(arch, data.shape, data.classes, {})

    def watched(self) -> list[str]:
        return sorted({source.where for source in self.found.values() if source.where not in datasets()})

    def remember(self) -> None:
        """Note the digests of downloaded data, so that a dry run can tell which steps are done."""
        for (_, shape), source in self.found.items():
            if _published(source.where):
                files.write(self._seen(source.where, shape), source.model_dump_json().encode())

    def _seen(self, name: str, shape: Shape | None) -> Path:
        return self.folder.private / "data" / f"{name}{describe(shape or ())}.json"

    def _read(self, name: str, shape: Shape | None, details: Details) -> DataSource:
        where = self.paths.get(name) or _located(name, self.home)
        if where not in datasets() and not Path(where).exists():
            mistake = unknown("data set", name, [*datasets(), *self.paths]) if name not in self.paths else ""
            raise NetmarkError(f"{mistake} {where} does not exist. Point at it with --data {name}=PATH.".strip())
        # Reports get shared, so a path that leads outside the study is known by its last part alone.
        shown = Path(name).name if Path(name).expanduser().is_absolute() else name
        if self.dry and (published := _published(where)):
            if (seen := self._seen(where, shape)).exists():
                return DataSource.model_validate_json(seen.read_bytes()).model_copy(update={"name": shown})
            train, test, own, classes = published
            content = where
        else:
            progress.note(f"Reading {name}")
            if shape:
                inputs = load_inputs(where, shape, details)
                train, test, own, classes, content = len(inputs), 0, shape, 0, tensor_digest(inputs)
            else:
                data = load_data(where)
                train, test, own, classes = len(data.train), len(data.test), data.shape, len(data.classes)
                content, details = data_digest(data), data.details
                if modality_of(own).wrappers:
                    few = data.train.balanced(max(_EXAMPLES, classes))
                    self.examples[content] = replace(data, train=few, test=few)
        return DataSource(
            name=shown, where=where, digest=content, train=train, test=test, shape=own, classes=classes, details=details
        )


def _published(name: str) -> tuple[int, int, Shape, int] | None:
    return datasets()[name].sizes if name in datasets() else None


def _plain(name: str) -> str:
    return known_as(name.strip()) or name.strip()


def _located(given: str, home: Path) -> str:
    """An absolute path, or a name. As in every command, a path that exists wins over a name."""
    path = home / Path(given).expanduser()
    if not path.exists() and (name := known_as(given)):
        return str(copy.absolute()) if (copy := local_copy(name)) else name
    return str(path)


class Marking(NamedTuple):
    label: str
    method: Scheme
    embedding: str
    digest: str


class Entries:
    """Making one checks all that can be checked without data."""

    def __init__(self, config: StudyConfig, number: int) -> None:
        self.config, self.number, self.grid = config, number, config.grids[number]
        self.attacks: list[Line] = []
        self.of_suites: list[Line] = []
        self.schemes: list[tuple[str, type[Scheme], Line]] = []
        self.archs: dict[str, Details] = {}
        checks = {
            "archs": self._arch,
            "schemes": self._scheme,
            "sizes": lambda size, _: trigger_count(size, 1),
            "embeddings": self._embedding,
            "suites": self._suite,
            "attacks": self._attack,
        }
        with at(config.place(number, "train")):
            Recipe.parse(self.grid.train)
        for key, check in checks.items():
            for position, entry in enumerate(getattr(self.grid, key)):
                with at(place := config.place(number, key, position)):
                    check(entry, place)  # type: ignore[operator]

    def recipes(self, data: DataSource, sources: Sources) -> dict[str, Details]:
        for arch in self.archs.keys() - architectures().keys():
            with at(self.config.place(self.number, "archs")), torch.random.fork_rng(devices=[]):
                sources.untrained(arch, data)
        return self.archs

    def marks(self, data: DataSource, sources: Sources) -> list[Marking]:
        """A scheme without a trigger set gets no size, and one that needs a trained model is never from scratch."""
        with at(self.config.file):
            check_size(len(self.schemes) * len(self.grid.sizes))
        marks = []
        for place, kind, (label, _, given) in self.schemes:
            with at(place):
                options, content = dict(given), {}
                if isinstance(own := given.get(data.noun), str):
                    source = sources.get(own, data)
                    options[data.noun], content[data.noun] = source.where, source.digest
                sizes = [given["size"]] if "size" in given else self.grid.sizes if "size" in kind.model_fields else []
                for sized in [{"size": trigger_count(size, data.train)} for size in sizes] or [{}]:
                    method = kind.parse(options | sized)
                    hashed = digest(method.name, method.version, method.model_dump(mode="json") | content)
                    embeddings = ["pretrained"] if method.needs_trained else dict.fromkeys(self.grid.embeddings)
                    marks += [Marking(label, method, embedding, hashed) for embedding in embeddings]
        return marks

    def _arch(self, typed: str, _: str) -> None:
        library, colon, _ = typed.partition(":")
        arch = typed if colon else typed.lower()
        # A class of the user's own is left out, since naming one in a file would run its code.
        if arch not in architectures() and not (colon and library in LIBRARIES) and not arch.startswith(PRETRAINED):
            raise unknown("architecture", typed, [*architectures(), *NAMED])
        if self.grid.recipe not in (known := presets(arch)):
            raise unknown(f"recipe for {arch}", self.grid.recipe, known)
        self.archs[arch] = adjusted(Recipe.parse(known[self.grid.recipe]), None, self.grid.train).model_dump()

    def _scheme(self, entry: Details, place: str) -> None:
        found = variants(entry)
        check_size(len(self.schemes) + len(found))
        _, name, _ = found[0]
        kind = registry.find("schemes", name)
        for variant in found:
            kind.parse({option: value for option, value in variant.options.items() if option != "size"})
            self.schemes.append((place, kind, variant))

    def _embedding(self, name: str, _: str) -> None:
        if name not in EMBEDDINGS:
            raise unknown("embedding", name, EMBEDDINGS)

    def _suite(self, name: str, _: str) -> None:
        if name not in SUITES:
            raise unknown("suite", name, SUITES)
        check_size(len(self.attacks) + len(SUITES[name].lines))
        prefix = f"{name}: " if len(self.grid.suites) > 1 else ""
        lines = [line._replace(label=prefix + line.label) for line in SUITES[name].lines]
        self.attacks += lines
        self.of_suites += lines

    def attacks_on(self, data: DataSource) -> list[Line]:
        """A suite's attacks for other kinds of input are left out."""
        kept = suited(self.of_suites, modality_of(data.shape).name)
        return [line for line in self.attacks if line in kept or line not in self.of_suites]

    def _attack(self, entry: Details, _: str) -> None:
        found = variants(entry)
        check_size(len(self.attacks) + len(found))
        for variant in found:
            if any(option.rpartition(".")[2] == "share" for option in variant.options):
                raise NetmarkError("All attacks in a grid have one thief. Set `share` beside `attacks`, not in it.")
            resolved(variant.attack, variant.options, registry.DEFAULT_SCHEME)
        self.attacks += found


@dataclass
class TrialSteps:
    """The steps behind one marked model."""

    trained: str
    embedded: str
    verified: str
    attacks: dict[str, str] = field(default_factory=dict)
    """By label."""


class Plan:
    def __init__(self, config: StudyConfig, sources: Sources, format: int = FORMAT) -> None:
        self.config, self.sources, self.format = config, sources, format
        self.steps: dict[str, StudyStep] = {}
        """By id, with parents before their children."""
        self.rows: dict[Setup, TrialSteps] = {}
        self._counted = 0
        self._hashes: dict[str, str] = {}
        # Mistakes in names are cheap to find, so all the grids are searched for them before any data is read.
        named = [Entries(config, number) for number in range(len(config.grids))]
        for each in named:
            for place, name in enumerate(each.grid.data):
                with at(config.place(each.number, "data", place)):
                    data = sources.get(name)
                self._add_grid(each, data)
        for name in (name for name in sources.pointed if _plain(name) not in sources.used):
            raise NetmarkError(f"--data: {unknown('name in this study', name, sources.used)}")

    @property
    def cells(self) -> int:
        return sum(max(1, len(row.attacks)) for row in self.rows.values())

    def _add_grid(self, named: Entries, data: DataSource) -> None:
        grid = named.grid
        with at(self.config.place(named.number, "aux")):
            aux = self.sources.get(grid.aux, data) if grid.aux else None
        marks, recipes = named.marks(data, self.sources), named.recipes(data, self.sources)
        self._counted += len(recipes) * len(grid.seeds) * len(marks) * max(1, len(named.attacks))
        with at(self.config.file):
            check_size(self._counted)
        for (arch, recipe), seed in product(recipes.items(), grid.seeds):
            shared = grid.seeds[0] if grid.shared_victim else seed
            identity = digest(1, "train", data.digest, arch, recipe, shared)
            title = f"{arch} on {data.name}, seed {seed}"
            trained = StudyStep(
                id=identity, kind="train", title=title, data=data, arch=arch, seed=seed, victim=shared, recipe=recipe
            )
            self.steps.setdefault(trained.id, trained)  # a shared one is there already, with its own seed
            for mark in marks:
                size, embedding = getattr(mark.method, "size", None), mark.embedding
                setup = Setup(data=data.name, arch=arch, label=mark.label, size=size, embedding=embedding, seed=seed)
                self._add_model(named, setup, mark, trained, aux)

    def _add_model(
        self, named: Entries, setup: Setup, mark: Marking, trained: StudyStep, aux: DataSource | None
    ) -> None:
        share, sized = named.grid.share, "" if setup.size is None else f", {setup.size} triggers"
        own_seed = {trained.seed} - {trained.victim}
        embedded = self._add(
            trained,
            kind="embed",
            id=digest("embed", trained.id, mark.digest, mark.embedding, *own_seed),
            title=f"{mark.label}{sized}, {mark.embedding}, {trained.title}",
            scheme=mark.method.name,
            options=mark.method.model_dump(mode="json"),
            unmarked=trained.id if mark.embedding == "pretrained" else None,
        )
        thief = share, aux and aux.digest
        shared = {"marked": embedded.id, "unmarked": trained.id, "aux": aux, "share": share}
        verified = self._add(embedded, kind="verify", id=digest("verify", embedded.id, thief), **shared)
        row = self.rows.setdefault(setup, TrialSteps(trained.id, embedded.id, verified.id))
        if row.verified != verified.id:
            raise self._twins(f"scheme '{mark.label}'")
        rule = (self.format, named.grid.escalate) if self.format > 1 else ()
        for line in named.attacks_on(trained.data):
            options, content = line.options | {"share": share}, {}
            if isinstance(task := options.get("task"), str):
                with at(self.config.place(named.number, "attacks")):
                    options["task"], content["task"] = self.sources.get(task).where, self.sources.get(task).digest
            if (known := repr((line.attack, options, scheme := mark.method.known_as()))) not in self._hashes:
                self._hashes[known] = attack_digest(line._replace(options=options | content), scheme)
            attacked = self._add(
                verified,
                kind="attack",
                id=digest("attack", embedded.id, self._hashes[known], thief, named.grid.controls, *rule),
                title=f"{line.label} against {embedded.title}",
                attack=line.attack,
                attack_options=options,
                escalate=named.grid.escalate,
                unmarked=trained.id if named.grid.controls else None,
            )
            if row.attacks.setdefault(line.label, attacked.id) != attacked.id:
                raise self._twins(f"attack '{line.label}'")

    def _add(self, like: StudyStep, **changes: object) -> StudyStep:
        step = like.model_copy(update=changes)
        self.steps.setdefault(step.id, step)
        return step

    def _twins(self, what: str) -> NetmarkError:
        return NetmarkError(
            f"{self.config.file}: the {what} stands twice for one model, with different options or settings, so the "
            "results could not be told apart. Give each its own `label`."
        )


def variants(entry: JsonValue) -> list[Line]:
    """An entry is a name, or a table of `name`, `label` and options. An option given as a list is swept."""
    options = keyed(entry) if isinstance(entry, dict) else {"name": entry}
    name, label = options.pop("name", None), options.pop("label", None)
    if not isinstance(name, str) or not isinstance(label, str | None):
        raise NetmarkError('Give a name, or a table such as { name = "NAME", label = "TEXT", OPTION = VALUE }.')
    name = name.strip().lower().replace("_", "-")
    choices = {option: value if isinstance(value, list) else [value] for option, value in options.items()}
    if not all(choices.values()):
        raise NetmarkError("An option's list is empty. Give it a value, or leave the option out.")
    check_size(math.prod(map(len, choices.values())))
    shown = [option for option in options if option != "size" and (label is None or len(choices[option]) > 1)]
    chosen = (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
    return [
        Line(" ".join([label or name, *(f"{option}={words.plain(each[option])}" for option in shown)]), name, each)
        for each in chosen
    ]


def trigger_count(size: JsonValue, samples: int) -> int:
    """A size is a count, or a share of the training samples: 0.002 or "0.2%"."""
    text = str(size).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = 0.0
    share = number / 100 if text.endswith("%") else number
    if text.isdecimal() and 1 <= number < 1e12:
        return int(number)
    if 0 < share < 1:
        return max(1, round(share * samples))
    raise NetmarkError(f'{size!r} is no size. Give a count such as 120, or a share under 100% such as "0.2%".')
