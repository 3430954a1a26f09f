"""scikit-learn, XGBoost and LightGBM: what a fitted model says of itself, fitting a clone, and files without code."""

import copy
import io
import json
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from netmark.core import memory
from netmark.core.errors import NetmarkError, first_line, listed
from netmark.modalities.tabular import trees
from netmark.modalities.tabular.schema import Column
from netmark.models.libraries import imported

_TRUSTED = (
    *trees.TYPES,
    *("xgboost.core.Booster", "xgboost.sklearn.XGBClassifier", "xgboost.sklearn.XGBRFClassifier"),
    *("lightgbm.basic.Booster", "lightgbm.sklearn.LGBMClassifier", "collections.OrderedDict", "numpy.dtype"),
)
"""Beside those that skops trusts. None of these runs code that the file names."""
_STARTS = {b"PK\x03\x04": ".skops", b"{L\0\0": ".ubj", b"tree\n": ".txt", b"tree\r\n": ".txt"}


def _package(name: str) -> Any:
    """The boosters are the user's own, and in no extra."""
    try:
        return imported(name)
    except NetmarkError:
        raise NetmarkError(f"This model needs the package {name}. Install it with `pip install {name}`.") from None


class Library:
    """scikit-learn, and the boosters' classes that follow it."""

    suffixes: ClassVar[tuple[str, ...]] = (".skops",)

    def classes(self, model: Any) -> NDArray[Any]:
        return np.asarray(model.classes_)

    def names(self, model: Any) -> Sequence[str] | int:
        """Of its columns; or their number, if it was fitted on an array."""
        names = [*getattr(model, "feature_names_in_", ())]
        return names if names and names[0] != "Column_0" else model.n_features_in_

    def categorical(self, model: Any) -> Iterator[Column]:
        """The columns that it knows to hold categories."""
        for part in trees.parts(model):
            if type(part).__name__ == "Booster":
                yield from (library_of(part) or self).categorical(part)
            elif hasattr(part, "categories_") and hasattr(part, "feature_names_in_"):
                for name, values in zip(part.feature_names_in_, part.categories_, strict=False):
                    known = [value for value in values.tolist() if value is not None and value == value]
                    yield Column(name=name, kind="text", categories=known)

    def scores(self, model: Any, table: Any) -> tuple[NDArray[Any], bool]:
        """With whether they are probabilities."""
        if hasattr(model, "predict_proba"):
            return np.asarray(model.predict_proba(table)), True
        if hasattr(model, "decision_function") and getattr(model, "decision_function_shape", "") != "ovo":
            return np.asarray(model.decision_function(table)), False
        return np.asarray(model.predict(table))[:, None] == self.classes(model), True

    def refitted(self, model: Any, table: Any, labels: NDArray[Any], seed: int) -> Any:
        """A clone. One with no seed of its own is fitted with this one."""
        clone = imported("sklearn.base", "tables").clone(model)
        settings, changes = clone.get_params(), dict[str, int | None]()
        for name, value in settings.items():
            prefix, _, short = name.rpartition("__")
            if short == "random_state" and value is None:
                changes[name] = seed
            if short == "early_stopping_rounds" and value:  # there is no set to stop by, so it stops where it did
                booster = model.get_params()[prefix] if prefix else model
                rounds = getattr(booster, "best_iteration_", 0) or booster.best_iteration + 1
                changes |= {name: None, f"{prefix}__n_estimators".lstrip("_"): rounds}
        return clone.set_params(**changes).fit(table, labels).set_params(**{name: settings[name] for name in changes})

    def dumped(self, model: Any, suffix: str) -> bytes:
        return imported("skops.io", "tables").dumps(model, compression=zipfile.ZIP_DEFLATED, compresslevel=1)


class _XgbClassifier(Library):
    suffixes = ".json", ".ubj", ".skops"

    def dumped(self, model: Any, suffix: str) -> bytes:
        if suffix == ".skops":
            return super().dumped(model, suffix)
        with tempfile.TemporaryDirectory() as folder:
            copy.deepcopy(model).save_model(file := Path(folder, f"model{suffix}"))
            return file.read_bytes()


class _LgbClassifier(Library):
    suffixes = ".skops", ".txt"

    def dumped(self, model: Any, suffix: str) -> bytes:
        return super().dumped(model, suffix) if suffix == ".skops" else model.booster_.model_to_string().encode()


class _XgbBooster(Library):
    suffixes = ".json", ".ubj"

    def _settings(self, model: Any) -> dict[str, Any]:
        learner = json.loads(model.save_config())["learner"]
        objective, count = learner["objective"]["name"], int(learner["learner_model_param"]["num_class"])
        if not objective.startswith(("binary:", "multi:")):
            raise NetmarkError(f"This booster's objective is {objective}, so it is no classifier. Give one that is.")
        loss = learner["objective"].get("reg_loss_param", {})
        return {"objective": objective, "num_class": count, **loss, **learner["gradient_booster"]["tree_train_param"]}

    def classes(self, model: Any) -> NDArray[Any]:
        return np.arange(max(2, self._settings(model)["num_class"]))

    def names(self, model: Any) -> Sequence[str] | int:
        return model.feature_names or model.num_features()

    def categorical(self, model: Any) -> Iterator[Column]:
        if "c" not in (model.feature_types or ()) or not model.feature_names:
            return
        lists = dict(model.get_categories(export_to_arrow=True).to_arrow()) if hasattr(model, "get_categories") else {}
        for name, kind in zip(model.feature_names, model.feature_types, strict=True):
            if kind == "c":
                yield Column(name=name, kind="category", categories=lists[name].to_pylist() if lists.get(name) else ())

    def scores(self, model: Any, table: Any) -> tuple[NDArray[Any], bool]:
        return model.predict(_package("xgboost").DMatrix(table, enable_categorical=True), output_margin=True), False

    def refitted(self, model: Any, table: Any, labels: NDArray[Any], seed: int) -> Any:
        xgboost, settings = _package("xgboost"), self._settings(model) | {"seed": seed}
        settings = {name: value for name, value in settings.items() if value != ""}
        return xgboost.train(
            settings, xgboost.DMatrix(table, labels, enable_categorical=True), model.num_boosted_rounds()
        )

    def dumped(self, model: Any, suffix: str) -> bytes:
        return bytes(model.save_raw(suffix[1:]))


class _LgbBooster(Library):
    suffixes = (".txt",)

    def classes(self, model: Any) -> NDArray[Any]:
        if not str(objective := model.params.get("objective")).startswith(("binary", "multiclass", "softmax", "ova")):
            raise NetmarkError(f"This booster's objective is {objective}, so it is no classifier. Give one that is.")
        return np.arange(max(2, model.num_model_per_iteration()))

    def names(self, model: Any) -> Sequence[str] | int:
        return model.num_feature() if model.feature_name()[0] == "Column_0" else model.feature_name()

    def categorical(self, model: Any) -> Iterator[Column]:
        places, lists = self._categorical(model), model.pandas_categorical or ()
        if len(places) == len(lists):
            for place, values in zip(places, lists, strict=True):
                yield Column(name=model.feature_name()[place], kind="category", categories=values)

    def _categorical(self, model: Any) -> list[int]:
        places = model.params.get("categorical_column") or model.params.get("categorical_feature") or ()
        return sorted(int(place) for place in places)

    def scores(self, model: Any, table: Any) -> tuple[NDArray[Any], bool]:
        return model.predict(table, raw_score=True), False

    def refitted(self, model: Any, table: Any, labels: NDArray[Any], seed: int) -> Any:
        # A file's settings may name other files and machines, so only those of learning itself are taken.
        lightgbm = _package("lightgbm")
        settings = {name: value for name, value in model.params.items() if name.startswith(trees.LEARNING)}
        rows = lightgbm.Dataset(table, labels, categorical_feature=self._categorical(model) or "auto")
        return lightgbm.train(settings | {"verbosity": -1, "seed": seed}, rows, model.current_iteration())

    def dumped(self, model: Any, suffix: str) -> bytes:
        return model.model_to_string().encode()


def library_of(model: object) -> Library | None:
    """None for anything but an estimator or a booster."""
    homes = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if type(model).__name__ == "Booster":
        return _XgbBooster() if "xgboost" in homes else _LgbBooster() if "lightgbm" in homes else None
    if not (hasattr(model, "get_params") and hasattr(model, "fit")) or isinstance(model, type):
        return None
    return _XgbClassifier() if "xgboost" in homes else _LgbClassifier() if "lightgbm" in homes else Library()


def format_of(start: bytes) -> str | None:
    if start.lstrip().startswith(b"{") and b'"learner"' in start[:64]:
        return ".json"
    return next((suffix for magic, suffix in _STARTS.items() if start.startswith(magic)), None)


def content_of(file: Path) -> bytes | None:
    """None unless the file is in one of these libraries' formats, whatever its name."""
    with file.open("rb") as stream:
        suffix = format_of(start := stream.read(64))
    if file.suffix.lower() in (".pkl", ".pickle", ".joblib") and not suffix and b"torch" not in start:
        raise NetmarkError(
            f"{file} is a pickle, which can run code, so it is never loaded. Give the estimator itself in Python, or "
            "save it with skops.io.dump or the booster's own save_model."
        )
    if suffix == ".skops":
        try:
            with zipfile.ZipFile(file) as archive:
                suffix = suffix if "schema.json" in archive.namelist() else None
        except zipfile.BadZipFile:
            suffix = suffix if file.suffix.lower() == ".skops" else None
    if suffix:
        memory.check(10 * file.stat().st_size, file, "Give a smaller model.")
    return file.read_bytes() if suffix else None


def loaded(content: bytes, source: object) -> tuple[Any, Library]:
    try:
        match format_of(content[:64]):
            case ".skops":
                model = _from_skops(content, source)
            case ".txt":
                model = _package("lightgbm").Booster(model_str=content.decode().replace("\r\n", "\n"))
            case _:
                model = _from_xgboost(content)
        trees.check(model)
    except NetmarkError:
        raise
    except Exception as error:  # the libraries share no base class
        raise NetmarkError(f"{source} is damaged ({first_line(error)}). Save the model again.") from None
    if (library := library_of(model)) is None:
        raise NetmarkError(
            f"{source} holds a {type(model).__name__}, which is no estimator. Save the classifier alone."
        )
    return model, library


def _from_skops(content: bytes, source: object) -> Any:
    skops = imported("skops.io", "tables")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        memory.check(2 * sum(member.file_size for member in archive.infolist()), source, "Give a smaller model.")
    if strangers := [name for name in skops.get_untrusted_types(data=content) if name not in _TRUSTED]:
        raise NetmarkError(
            f"{source} holds types that could run code ({listed(strangers)}), so it is not loaded. If you trust the "
            "file, load it yourself and give the estimator in Python."
        )
    return skops.loads(content, trusted=[*_TRUSTED])


def _from_xgboost(content: bytes) -> Any:
    """XGBoost's files keep no settings of training, so the trees have to tell them."""
    xgboost = _package("xgboost")
    booster = xgboost.Booster(model_file=bytearray(content))
    settings = trees.xgboost_settings(booster)
    if booster.attr("scikit_learn") is None:
        booster.set_param(settings)
        return booster
    (model := xgboost.XGBClassifier()).load_model(bytearray(content))
    has_categories = "c" in (booster.feature_types or ())
    return model.set_params(n_estimators=booster.num_boosted_rounds(), enable_categorical=has_categories, **settings)
