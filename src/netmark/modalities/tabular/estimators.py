"""A fitted estimator or booster, as a module from stored rows to logits."""

import copy
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from netmark.core import files
from netmark.core.errors import NetmarkError, first_line
from netmark.core.labelmap import plain, spelled
from netmark.core.samples import Samples, numbered
from netmark.modalities.tabular import stores
from netmark.modalities.tabular.networks import schema_of
from netmark.modalities.tabular.schema import Column, Schema
from netmark.modalities.tabular.stores import Library
from netmark.models.base import Framing, Spec
from netmark.models.libraries import explained, imported
from netmark.models.wrapping import Wrapped

ARCH = "estimator:"
_FLOOR = 1e-3  # under a forest's probabilities, of which most are 0
_DRAWS = 4  # rows that stand for one with a soft label
_CONTENT = "content"


def forest() -> Any:
    return imported("sklearn.ensemble", "tables").RandomForestClassifier()


def boosting() -> Any:
    return imported("sklearn.ensemble", "tables").HistGradientBoostingClassifier(l2_regularization=1.0)


BUILT_IN = {"forest": forest, "boosting": boosting}


class _Fitted:
    """The library's own object. It is never changed, so copies of a module share it."""

    def __init__(self, model: Any, library: Library, content: bytes | None = None) -> None:
        self.model, self.library = model, library
        self.suffix = (content and stores.format_of(content[:64])) or library.suffixes[0]
        self.contents = {self.suffix: content} if content else {}

    def content(self, suffix: str) -> bytes:
        if suffix not in self.contents:
            with explained(f"save the model as {suffix}"):
                self.contents[suffix] = self.library.dumped(self.model, suffix)
        return self.contents[suffix]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class Estimator(Wrapped):
    """Its `spec` describes the rows that it is given, and `own` the columns that it was fitted on."""

    learns_by_itself = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(nn.Identity(), spec)
        self.fitted: _Fitted | None = None
        self.own = Schema.of({}, spec.shape[0])
        self.rehearsal: _Fitted | None = None
        """Fitted like it, but without the rows on which the cost of marking is measured."""

    @classmethod
    def of(cls, model: Any, library: Library, names: Sequence[str] = (), content: bytes | None = None) -> Self:
        kind = type(model).__name__
        try:
            own, classes = _schema(model, library), [spelled(str(label)) for label in library.classes(model).tolist()]
            if library.classes(model).ndim != 1 or len(classes) < 2:
                raise ValueError("it must choose one of several classes")
        except (AttributeError, ValueError, TypeError, LookupError) as error:
            if isinstance(error, NetmarkError):
                raise
            raise NetmarkError(
                f"This {kind} is no fitted classifier of rows ({first_line(error)}). Give one."
            ) from None
        if len(names) not in (0, len(classes)):
            raise NetmarkError(f"The model has {len(classes)} classes, but {len(names)} names. Give one for each.")
        fields: dict[str, Any] = {"mean": (0.0,), "std": (1.0,), "framing": Framing(details=own.details)}
        made = cls(Spec(arch=ARCH + kind, shape=(len(own.columns),), classes=tuple(names or classes), **fields))
        made.fitted, made.own = _Fitted(model, library, content), own
        return made

    @property
    def _fit(self) -> _Fitted:
        if self.fitted is None:
            raise NetmarkError("The model has not been fitted. Train it first.")
        return self.fitted

    @property
    def library(self) -> Library:
        return self._fit.library

    @property
    def taken(self) -> tuple[list[int], Schema]:
        """Which of a row's values the model takes, and those columns under its own names and types."""
        given, columns = schema_of(self.spec), []
        places = self.own.sources_in(given)
        for own, column in zip(self.own.columns, (given.columns[place] for place in places), strict=True):
            changes: dict[str, Any] = {"name": own.name}
            if own.is_coded and column.is_coded:  # the model's own spelling, which may have stray spaces
                codes = own.codes(column.categories)
                pairs = zip(column.categories, map(int, codes), strict=True)
                changes["categories"] = tuple(value if code < 0 else own.categories[code] for value, code in pairs)
                changes["kind"] = "category" if own.kind == "category" else column.kind
            columns.append(column.model_copy(update=changes))
        return places, Schema(columns=columns)

    def table(self, inputs: Tensor) -> Any:
        places, schema = self.taken
        table = schema.table(inputs[:, places])
        for own in self.own.columns:
            if own.kind == "category" and own.categories:  # a booster may go by the codes
                table[own.name] = _as_categories(table[own.name], own.categories)
        return table

    def forward(self, inputs: Tensor) -> Tensor:
        if not len(inputs):
            return inputs.new_zeros(0, len(self.spec.classes))
        with (
            explained(f"run the {type(self._fit.model).__name__} on these rows"),
            warnings.catch_warnings(action="ignore"),
        ):
            found, are_shares = self._fit.library.scores(self._fit.model, self.table(inputs))
        scores = torch.as_tensor(np.array(found, np.float32), device=inputs.device).view(len(inputs), -1)
        if scores.shape[1] == 1:
            return torch.cat([-scores, scores], 1) / 2
        return (scores + _FLOOR).log() if are_shares else scores

    def learn(self, samples: Samples) -> None:
        self.fitted, self.rehearsal = self.clone_fitted(samples), None
        self.own = _schema(self.fitted.model, self.fitted.library)

    def clone_fitted(self, samples: Samples) -> _Fitted:
        inputs, labels, count = samples.inputs.cpu(), samples.labels.cpu(), len(self.spec.classes)
        if labels.ndim == 2:  # not every estimator takes weights, so rows are repeated with labels in proportion
            levels = (torch.arange(_DRAWS) + torch.rand(len(labels), 1)) / _DRAWS
            labels = torch.searchsorted(labels.cumsum(1), levels).clamp(max=count - 1).flatten()
            inputs = inputs.repeat_interleave(_DRAWS, 0)
        # Some estimators refuse a class with under two rows, and all would number their outputs otherwise.
        scarce = torch.arange(count).repeat_interleave((2 - labels.bincount(minlength=count)).clamp(min=0))
        rows = [int((labels == label).int().argmax()) for label in scarce]
        inputs, labels = torch.cat([inputs, inputs[rows]]), torch.cat([labels, scarce])
        start = self.fitted or self._built_in()
        classes = start.library.classes(start.model) if self.fitted else np.array(self.spec.classes)
        if not self.fitted:  # scikit-learn sorts its classes, and the outputs must stay in the order of the spec
            classes = classes if (classes[:-1] < classes[1:]).all() else _sortable(self.spec.classes)
        with explained(f"fit a clone of the {type(start.model).__name__}"), warnings.catch_warnings(action="ignore"):
            seed = int(torch.randint(2**31 - 1, ()))
            model = start.library.refitted(start.model, self.table(inputs), classes[labels.numpy()], seed)
        (fitted := _Fitted(model, start.library)).suffix = start.suffix
        return fitted

    def _built_in(self) -> _Fitted:
        """Behind an encoder, if the rows have text."""
        model, given = BUILT_IN[self.spec.arch](), schema_of(self.spec)
        self.own = Schema(columns=[Column(name=column.name) for column in given.columns])
        if coded := [column.name or place for place, column in enumerate(given.columns) if column.is_coded]:
            compose, pipeline, preprocessing = (
                imported(f"sklearn.{name}") for name in ("compose", "pipeline", "preprocessing")
            )
            encoder = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False, max_categories=64)
            model = pipeline.make_pipeline(
                compose.make_column_transformer((encoder, coded), remainder="passthrough"), model
            )
        return _Fitted(model, Library())

    def rehearsed(self) -> Self:
        """As it answers rows that it was not fitted on."""
        twin = copy.deepcopy(self)
        twin.fitted = self.rehearsal or self.fitted
        return twin

    @property
    def netmark_marking(self) -> Any:
        from netmark.modalities.tabular.marking import Refitting

        return Refitting

    @property
    def netmark_fit(self) -> Any:
        from netmark.modalities.tabular.marking import fit_with_triggers

        return fit_with_triggers

    def handed_back(self) -> Any:
        return self._fit.model

    @property
    def suffix(self) -> str | None:
        return self.fitted.suffix if self.fitted else ".skops"

    def _format(self, path: files.PathLike) -> str:
        ending, allowed = Path(path).suffix.lower(), (self.fitted.library if self.fitted else Library).suffixes
        if ending in {".skops", ".json", ".ubj", ".txt", ".pkl", ".pickle", ".joblib"} - {*allowed}:
            raise NetmarkError(f"This model cannot be saved as {ending}. End the name in {' or '.join(allowed)}.")
        return ending if ending in allowed else self.suffix or ""

    def check_target(self, path: files.PathLike) -> None:
        self._format(path)
        files.check_target(path)

    def save(self, path: files.PathLike) -> None:
        files.write(path, self._fit.content(self._format(path)))

    def as_onnx(self) -> Any:
        from netmark.modalities.tabular.exporting import graph_of

        return graph_of(self)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Its state is its file."""
        content = self.fitted and bytearray(self.fitted.content(self.fitted.suffix))
        lazy = nn.parameter.UninitializedBuffer()
        destination[prefix + _CONTENT] = torch.frombuffer(content, dtype=torch.uint8) if content else lazy

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (stored := state.get(prefix + _CONTENT)) is None:
            rest[2].append(prefix + _CONTENT)
            return
        model, library = stores.loaded(content := stored.cpu().numpy().tobytes(), "The model")
        self.fitted, self.own, self.rehearsal = _Fitted(model, library, content), _schema(model, library), None


def _schema(model: Any, library: Library) -> Schema:
    if isinstance(names := library.names(model), int | np.integer):
        return Schema.of({}, int(names))
    known = {plain(column.name): column for column in library.categorical(model)}
    return Schema(columns=[known.get(plain(name), Column()).model_copy(update={"name": name}) for name in names])


def _as_categories(series: Any, known: Sequence[Any]) -> Any:
    pandas = imported("pandas", "tables")
    return pandas.Categorical.from_codes(pandas.Index(known).get_indexer(series.astype(object)), known)


def _sortable(classes: Sequence[str]) -> Any:
    """The classes as whole numbers if they are those, in rising order; or else their places."""
    whole = all(name.removeprefix("-").isdecimal() and len(name) < 18 for name in classes)
    numbers = np.array([int(name) for name in (classes if whole else numbered(len(classes)))])
    return numbers if (numbers[:-1] < numbers[1:]).all() else np.arange(len(classes))
