"""Watermark trained classifiers, prove ownership from their answers, and test the mark against thieves.

Names are imported on first use, so that `import netmark` does not import torch. The imports below are the one list of
them: type checkers follow it, and `__getattr__` reads it from this file.
"""

import ast
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from netmark.core import progress as progress

__version__ = "0.4.0"

sys.modules["netmark.progress"] = progress  # so that it can be imported by that name, as `os.path` can

if TYPE_CHECKING:
    from netmark.api.attack import Attacked as Attacked, attack as attack
    from netmark.api.audit import audit as audit
    from netmark.api.commit import commit as commit
    from netmark.api.copies import Copies as Copies
    from netmark.api.demo import demo as demo
    from netmark.api.embed import embed as embed
    from netmark.api.listing import list as list
    from netmark.api.recheck import Rechecked as Rechecked, recheck as recheck
    from netmark.api.recommend import recommend as recommend
    from netmark.api.serve import serve as serve
    from netmark.api.study import study as study
    from netmark.api.train import accuracy as accuracy, train as train
    from netmark.api.verify import verify as verify, verify_all as verify_all
    from netmark.core.errors import NetmarkError as NetmarkError
    from netmark.core.key import Key as Key
    from netmark.core.memory import tune_allocator as tune_allocator
    from netmark.core.modality import Modality as Modality, load_data as load_data
    from netmark.core.price import cheap_keys as cheap_keys
    from netmark.core.records import Audit as Audit, Verdict as Verdict
    from netmark.core.samples import Data as Data, Samples as Samples
    from netmark.core.task import Task as Task
    from netmark.models.base import Classifier as Classifier, Spec as Spec
    from netmark.models.formats import load as load, save as save
    from netmark.models.formats.onnx import export as export
    from netmark.models.base import Framing as Framing
    from netmark.core.trials import Recommendation as Recommendation
    from netmark.core.trials import Summary as Summary
    from netmark.schemes.tiebreaking.coins import TieBreaker as TieBreaker
    from netmark.verification.evidence.commitment import Opening as Opening
    from netmark.verification.suspects.remote.endpoint import Endpoint as Endpoint
else:  # a type checker that saw `__getattr__` would accept any name
    _BLOCK = next(node for node in ast.parse(__spec__.loader.get_source(__name__)).body if isinstance(node, ast.If))
    _HOMES = {alias.name: line.module for line in _BLOCK.body for alias in line.names}
    __all__ = sorted([*_HOMES, "progress"])

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'netmark' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> tuple[str, ...]:
        return *__all__, "__version__"
