"""The trees inside a model.

The libraries follow a tree's indices without checking them, which is why skops does not trust scikit-learn's tree
types. So a file's trees are checked here before any row goes through them.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

TYPES = "sklearn.tree._tree.Tree", "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor"
LEARNING = (
    *("objective", "boosting", "num_class", "num_leaves", "learning_rate", "max_depth", "max_bin", "max_cat", "min_"),
    *("lambda_l", "reg_", "bagging_f", "feature_fraction", "subsample", "colsample", "extra_trees", "is_unbalance"),
    *("scale_pos_weight", "cat_l2", "cat_smooth", "path_smooth", "monotone_", "zero_as_missing", "use_missing"),
    *("drop_rate", "top_rate", "other_rate", "linear_", "sigmoid", "num_threads", "eta"),
)
"""How LightGBM's settings of learning start."""


def parts(model: object, seen: set[int] | None = None) -> Iterator[Any]:
    """The model and every object inside it, once."""
    seen = set() if seen is None else seen
    if id(model) in seen or isinstance(model, str | int | float | type | None):
        return
    seen.add(id(model))
    inner: Any = ()
    if isinstance(model, np.ndarray):
        inner = model.flat if model.dtype == object else ()
    elif isinstance(model, dict | list | tuple):
        inner = model.values() if isinstance(model, dict) else model
    elif not callable(model) or hasattr(model, "get_params"):
        yield model
        inner = getattr(model, "__dict__", {}).values()
    for each in inner:
        yield from parts(each, seen)


def _name(part: object) -> str:
    return f"{type(part).__module__}.{type(part).__name__}"


def size(model: object) -> float:
    """In proportion to the number of rows that it was fitted on, or 0 if it does not tell."""
    for part in parts(model):
        if _name(part) == TYPES[0]:
            return part.weighted_n_node_samples[0]
        if _name(part) == TYPES[1]:
            return part.nodes["count"][0]
        if _name(part) == "xgboost.core.Booster":
            return next((tree["sum_hessian"][0] for tree in _xgboost_trees(part)), 0)
        if _name(part) == "lightgbm.basic.Booster":
            return part.dump_model(1)["tree_info"][0]["tree_structure"].get("internal_count", 0)
        if count := getattr(part, "n_samples_fit_", 0) or getattr(part, "shape_fit_", [0])[0]:
            return count
    return 0


def check(model: object) -> None:
    """Raises `ValueError` if a tree leads outside itself, round in a circle, or to a column that rows lack."""
    for owner in parts(model):
        if _name(owner) == "xgboost.core.Booster":
            _xgboost_trees(owner)
        # These check the width of their rows, and then hand them to their trees unchecked.
        elif _name(owner).startswith(
            (
                "sklearn.tree.",
                "sklearn.ensemble._forest",
                "sklearn.ensemble._gb.",
                "sklearn.ensemble._hist",
                "sklearn.ensemble._iforest",
            )
        ) and hasattr(owner, "fit"):
            for tree in parts(owner):
                if _name(tree) == TYPES[0]:
                    if not 0 < tree.node_count <= tree.capacity:
                        raise ValueError("a tree has more nodes than it holds")
                    _sound(tree.children_left, tree.children_right, tree.feature, owner.n_features_in_)
                elif _name(tree) == TYPES[1]:
                    nodes = tree.nodes
                    left, right = (
                        np.where(nodes["is_leaf"], -1, nodes[side].astype(int)) for side in ("left", "right")
                    )
                    _sound(left, right, nodes["feature_idx"], owner.n_features_in_)
                    if (nodes["bitset_idx"][nodes["is_categorical"] != 0] >= len(tree.raw_left_cat_bitsets)).any():
                        raise ValueError("a tree splits on categories that it does not list")


def _sound(left: NDArray[Any], right: NDArray[Any], columns: NDArray[Any], width: int) -> None:
    """No node is reached twice, and the root never."""
    splits = left != -1
    children, used = np.concatenate([left[splits], right[splits]]), columns[splits]
    inside = len(left) and ((children > 0) & (children < len(left))).all() and ((used >= 0) & (used < width)).all()
    if not inside or np.bincount(children, minlength=1).max() > 1:
        raise ValueError("a tree points outside itself")


def _xgboost_trees(booster: Any) -> list[dict[str, Any]]:
    inner = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    found = inner.get("gbtree", inner)["model"].get("trees", [])
    for tree in found:
        left, right, columns = (
            np.array(tree[name], int) for name in ("left_children", "right_children", "split_indices")
        )
        _sound(left, right, columns, booster.num_features())
    return found


def xgboost_settings(booster: Any) -> dict[str, Any]:
    """The depth that its trees reach, and the rate by which two leaves have shrunk from their parent's weight."""
    deepest, rates = 1, []
    for tree in _xgboost_trees(booster):
        left, right, level, depth = tree["left_children"], tree["right_children"], [0], 0
        while level := [child for node in level if left[node] != -1 for child in (left[node], right[node])]:
            depth += 1
        deepest, hessians = max(deepest, depth), tree["sum_hessian"]
        for node, pair in enumerate(zip(left, right, strict=True)):
            if pair[0] != -1 and left[pair[0]] == left[pair[1]] == -1 and abs(tree["base_weights"][node]) > 0.1:
                pull = sum(tree["split_conditions"][leaf] * (hessians[leaf] + 1) for leaf in pair)
                rates.append(pull / (hessians[node] + 1) / tree["base_weights"][node])
    rate = float(f"{np.median(rates):.2g}") if rates else 0.0
    return {"max_depth": deepest} | ({"learning_rate": rate} if 0 < rate <= 1 else {})
