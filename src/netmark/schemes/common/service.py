"""A model behind a wrapper that marks its answers."""

import copy
from abc import abstractmethod
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from netmark.core import files
from netmark.core.errors import NetmarkError
from netmark.core.key import Key
from netmark.models.base import Classifier, Spec, spec_of, weights_of
from netmark.models.formats.assembly import Origin, net_of, origin_of


class Service(Classifier):
    """Whatever saves it finds only the plain model, so a file has neither the secret nor the wrapper's mark."""

    replayable, wraps_model, marks_answers = False, True, True

    def __init__(self, model: nn.Module, key: Key, record: files.PathLike | None = None) -> None:
        nn.Module.__init__(self)  # the model inside does its own preprocessing
        self.model, self.key, self.training = weights_of(model), key, model.training
        self.folder = None if record is None else Path(record).expanduser()
        self.record: dict[Hashable, Any] = {}
        """The marked queries that this object has met."""

    @abstractmethod
    def evidence(self) -> Key:
        """The key with the recorded queries. Verify a suspected copy with it."""

    @property
    def spec(self) -> Spec | None:  # type: ignore[override]
        return spec_of(self.model)

    @property
    def net(self) -> nn.Module:  # type: ignore[override]
        return net_of(self.model)

    @property
    def netmark_origin(self) -> Origin | None:
        return origin_of(self.model)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.model.state_dict(*arguments, **options)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        return self.model.load_state_dict(state_dict, strict, assign)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return type(self)(copy.deepcopy(self.model, memo), self.key, self.folder)

    def __getstate__(self) -> NoReturn:
        raise NetmarkError("A pickle of a served model would hold the key. Save its weights with netmark.save.")
