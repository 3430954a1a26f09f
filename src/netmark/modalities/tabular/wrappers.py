"""The ways to get a model of rows. Jobs on other kinds of input pass through here, so the libraries load late."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

from netmark.core.errors import NetmarkError, listed
from netmark.core.records import Details
from netmark.core.samples import Data, numbered
from netmark.modalities.tabular import catalogue, estimators, stores
from netmark.modalities.tabular.estimators import Estimator
from netmark.modalities.tabular.networks import Encoded, Gapped, Recoding, described, schema_of
from netmark.modalities.tabular.schema import Schema
from netmark.models.adapter import adapted
from netmark.models.base import Classifier, Framing, Spec, run, spec_of
from netmark.models.description import Description
from netmark.models.guards import bare
from netmark.models.wrapping import Wrappers


class RowWrappers(Wrappers):
    def adopted(self, model: object, given: Description) -> nn.Module | None:
        if isinstance(model, nn.Module) or not (library := stores.library_of(model)):
            return None
        return Estimator.of(model, library, given.classes)

    def opened(self, found: Any, given: Description) -> nn.Module | None:
        if not isinstance(found, Path) or (content := stores.content_of(found)) is None:
            return None
        fitted, library = stores.loaded(content, found)
        return Estimator.of(fitted, library, given.classes, content)

    def fed(self, model: nn.Module, data: Data) -> nn.Module | None:
        if spec_of(model) or bare(model) is not model:
            return None
        schema = Schema.of(data.details, data.shape[0])
        if coded := [column.name or str(n + 1) for n, column in enumerate(schema.columns) if column.is_coded]:
            raise NetmarkError(
                f"The columns {listed(coded)} hold categories, and a torch module takes numbers. Give the table as the "
                "module takes it, or give a scikit-learn pipeline that holds the encoding."
            )
        if not schema.has_gaps:
            return None
        fields: dict[str, Any] = {"mean": (0.0,), "std": (1.0,), "framing": Framing(details=data.details)}
        wrapped = Gapped(adapted(model), Spec(arch="", shape=data.shape, classes=(), **fields))
        if not (logits := run(wrapped, data.train)).isfinite().all():
            raise _gaps(schema)
        wrapped.spec = wrapped.spec.model_copy(update={"classes": numbered(logits.shape[1])})
        return wrapped

    def around(self, net: nn.Module, spec: Spec) -> Classifier | None:
        return Gapped(adapted(net), spec) if schema_of(spec).has_gaps else None

    def built(self, spec: Spec, outputs: int | None) -> Classifier | None:
        if spec.arch in estimators.BUILT_IN or spec.arch.startswith(estimators.ARCH):
            return Estimator(spec)
        if spec.arch == "mlp" and ((schema := schema_of(spec)).has_codes or schema.has_gaps):
            return Encoded(spec, outputs or len(spec.classes), *catalogue.ARCHS["mlp"].arguments)
        return None

    def reading(self, model: nn.Module, details: Details) -> nn.Module | None:
        spec = spec_of(model)
        if spec is None or len(spec.shape) != 1 or "columns" not in details or spec.framing.details == details:
            return None
        own, given = schema_of(spec), Schema.of(details, len(details["columns"]))  # type: ignore[arg-type]
        if isinstance(inner := _innermost(model), Estimator) and (inner is model or own.agrees_with(given)):
            inner.own.sources_in(given)
            twin = copy.deepcopy(model)
            _innermost(twin).spec = described(spec, given)
            return twin
        if not own.agrees_with(given):
            return Recoding(model, own, given)
        if type(inner) is Classifier and given.has_gaps:
            raise _gaps(given)
        return None


def _innermost(model: Any) -> Any:
    return _innermost(model.model) if getattr(model, "wraps_model", False) else model


def _gaps(schema: Schema) -> NetmarkError:
    names = [column.name or str(place + 1) for place, column in enumerate(schema.columns) if column.gaps]
    return NetmarkError(f"The columns {listed(names)} have missing values, and the model cannot take those. Fill them.")


WRAPPERS = RowWrappers()
