"""Folders of inputs, with a folder for each class, and perhaps for splits, folds or patients."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from netmark.core import progress
from netmark.core.errors import NetmarkError, listed
from netmark.core.files import visible
from netmark.core.labelmap import positions
from netmark.core.sources import SPLITS, TEST_SPLITS, TRAIN_SPLITS, Files, Found, Kind, split_in

_FOLD = re.compile(r"(k|cv)?[\W_]*fold[\W_]*\d+", re.IGNORECASE)
_WORDS = (
    "k?fold|cv|split|batch|part|shard|chunk|(sub)?set|group|patient|sub(ject)?|participant|person|user|writer|donor|"
    "case|study|series|scan|slide|plate|sample|session|visit|run|trial|exp(eriment)?|day|week|site|hospital|"
    "cent(er|re)|lab|cam(era)?|device|video|clip|seq(uence)?|speaker"
)
_GROUP = re.compile(rf"^({_WORDS})[\W_]+\w|(?<![a-z])({_WORDS})[\W_]*\d|^(19|20)\d\d([-_.]?\d\d){{1,2}}(?!\d)")
"""site_berlin, scans_batch2 or a date."""
_CLASS = re.compile(r"class|label|categor|grade|stage|level|type|digit|^[cn]\d+$")


@dataclass(frozen=True)
class Folder:
    path: Path
    loose: list[Path]
    children: list["Folder"]
    """The subfolders that hold such files at some depth."""
    kind: Kind

    def files(self) -> list[Path]:
        return self.loose + [file for child in self.children for file in child.files()]

    def only_child(self) -> "Folder | None":
        return self.children[0] if len(self.children) == 1 and not self.loose else None

    def unwrapped(self) -> "Folder":
        """For a split that keeps everything one level down: train/images, or train/train."""
        child = self.only_child()
        return child if child and child.path.name.lower() in (self.kind.wrappers[0], self.path.name.lower()) else self

    def lowered(self) -> "Folder":
        """Without its first level of subfolders: fold_0/cat and fold_1/cat both become subfolders."""
        loose = [file for child in self.children for file in child.loose]
        return replace(
            self, loose=self.loose + loose, children=[inner for child in self.children for inner in child.children]
        )

    def names(self) -> list[str]:
        return sorted({child.path.name for child in self.children})


def scan(path: Path, kind: Kind, ancestors: frozenset[Path] = frozenset()) -> Folder:
    ancestors |= {path.resolve()}
    folder = Folder(path, [], [], kind)
    for entry in visible(path):
        if entry.is_dir():
            if entry.resolve() not in ancestors and ((child := scan(entry, kind, ancestors)).loose or child.children):
                folder.children.append(child)
        elif entry.suffix.lower() in kind.suffixes:
            folder.loose.append(entry)
    return folder


def splits_first(root: Folder) -> Folder:
    """cat/train and cat/test as train/cat and test/cat. Any other tree is returned as it is."""
    splits: dict[str, Folder] = {}
    for outer in root.children:
        if outer.loose or not all(map(split_in, outer.names())):
            return root
        for inner in outer.children:
            name = split_in(inner.path.name)
            split = splits.setdefault(name, Folder(root.path / name, [], [], root.kind))
            split.children.append(replace(inner, path=outer.path))
    if len(splits) < 2 or splits.keys().isdisjoint(TRAIN_SPLITS) or all(map(split_in, root.names())):
        return root
    if root.children[1:] and all(re.search(r"(fold|split|cv)[\W_]*\d", name.lower()) for name in root.names()):
        first, second = ({file.name for file in fold.files()} for fold in root.children[:2])
        if first == second:  # cross-validation: one fold's test files are the others' training files
            return root.children[0]
    return replace(root, children=list(splits.values()))


def at_classes(top: Folder) -> Folder:
    """The tree from the level of its classes, which may lie below folds, batches or patients."""
    names, found = top.names(), top.lowered()
    while found.children and _is_groups(found.names(), top.kind):
        found = found.lowered()
    if names and all(map(_FOLD.fullmatch, names)):
        return found
    inner = found.names()
    recurring = 1 < len(inner) < len(found.children) or (len(names) == 1 and _is_groups(names, top.kind))
    if not recurring or len(found.loose) - len(top.loose) >= len(top.files()) / 2:
        return top
    said = f"The classes of {top.path} are taken to be"
    if _is_groups(names, top.kind) or (_is_serial(names) and not _is_serial(inner)):
        progress.note(f"{said} {listed(inner, 3)}. If they are {listed(names, 3)}, start those names with class_.")
        return found
    if len(inner) <= len(found.children) / 2 and not _is_serial(inner):
        progress.note(f"{said} {listed(names, 3)}. If they are {listed(inner, 3)}, start the outer names with group_.")
    return top


def at_known(top: Folder, classes: Sequence[str]) -> Folder:
    """A test split from its first level that has only these classes, if there is one."""
    level = top
    while names := level.names():
        if len(positions(names, classes)) == len(names):
            return level
        level = level.lowered()
    return top


def _is_groups(names: list[str], kind: Kind) -> bool:
    """Whether the names say how files were gathered or stored, and not what they hold."""
    spaced = (re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower() for name in names)
    return all(name in kind.wrappers or (_GROUP.search(name) and not _CLASS.match(name)) for name in spaced)


def _is_serial(names: list[str]) -> bool:
    """Whether the names are identifiers, such as P07 or 8863. Small numbers are usually classes."""
    if all(map(str.isdecimal, names)):
        return min(map(int, names)) >= 1000
    stems = {re.sub(r"\d+", "0", name) for name in names}
    return len(stems) == 1 and "0" in stems.pop() and not _CLASS.search(names[0].lower())


def read(path: Path, kind: Kind, labelled: Callable[[Folder], Files | None] = lambda _: None) -> Found | None:
    """None if there are no such files. Unlabelled if there are fewer than two classes.

    `labelled` may find the classes of a test split that has no subfolders.
    """
    root = scan(path, kind)
    while child := root.only_child():
        root = child
    root = splits_first(root)
    splits = _splits(root)
    train = next((splits[name] for name in TRAIN_SPLITS if name in splits), None)
    if splits and not train:  # folds may lie beside a test folder
        rest = replace(root, children=[child for child in root.children if not split_in(child.path.name)])
        if (train := at_classes(rest)) is rest and len(root.children) > 1:
            raise NetmarkError(f"{root.path} has a test folder but no train folder. Add one, or give one split's path.")
        train = root if train is rest else train
    else:
        train = at_classes(train or root)
    if len(classes := train.names()) < 2:
        return Found(Files(files, None)) if (files := train.files()) else None
    tests = (at_known(splits[name], classes) for name in TEST_SPLITS if name in splits)
    test = next(filter(None, (_by_class(each) if each.children else labelled(each) for each in tests)), None)
    return Found(_by_class(train), test, train.loose)


def _by_class(folder: Folder) -> Files:
    children = sorted(folder.children, key=lambda child: child.path.name)
    parts = [child.files() for child in children]
    names = [unicodedata.normalize("NFC", child.path.name) for child in children]  # macOS stores accents apart
    return Files([file for part in parts for file in part], np.repeat(names, list(map(len, parts))))


def _splits(root: Folder) -> dict[str, Folder]:
    """The subfolders that are splits. Names alone do not tell: 'train' and 'test tube' may be classes."""
    named = [(name, child.unwrapped()) for child in root.children if (name := split_in(child.path.name))]
    nested = any(len(child.children) > 1 for _, child in named)
    if not nested and any(child.path.name.lower() not in SPLITS for child in root.children):
        return {}
    if len(splits := dict(named)) < len(named):
        paths = listed([str(child.path) for _, child in named])
        raise NetmarkError(f"Two of these folders name the same split: {paths}. Merge them, or move one away.")
    return splits
