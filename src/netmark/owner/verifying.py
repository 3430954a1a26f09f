"""Testing a suspect."""

from netmark.files import PathLike
from netmark.key import Key
from netmark.records import Verdict
from netmark.schemes._verdicts import judge
from netmark.suspects import SuspectLike, as_suspect

KeyLike = Key | PathLike


def as_key(key: KeyLike) -> Key:
    return key if isinstance(key, Key) else Key.load(key)


def verify(suspect: SuspectLike, key: KeyLike, alpha: float | None = None) -> Verdict:
    """Decide from its answers whether `suspect` derives from the model that `key` marked.

    A model made without the key is `detected` with probability at most `alpha`. The default is 1e-6, or 0.001 for
    schemes whose basis is `calibrated`.
    """
    key = as_key(key)
    return judge(as_suspect(suspect, key.classes), key, alpha)
