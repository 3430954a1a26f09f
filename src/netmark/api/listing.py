"""What netmark offers, by name."""

import builtins

from netmark.core import registry
from netmark.core.catalogue import architectures, datasets
from netmark.core.errors import unknown

KINDS = "schemes", "attacks", "archs", "datasets"


def list(kind: str, name: str | None = None) -> builtins.list[dict[str, str]]:
    """List what netmark offers, or the options of one scheme or attack.

    Args:
        kind: `schemes`, `attacks`, `archs` or `datasets`.
        name: A scheme or attack whose options to list, or one architecture or data set.

    Returns:
        Rows, each with a `name` and a `summary`. A scheme or attack also has the `inputs` that it takes (a modality's
            name, or `any`) and a link to its `paper`, which is empty if it has none. An option has its `default`, and
            its method's `paper`.

    Raises:
        NetmarkError: If the kind or the name is unknown.

    Examples:
        >>> {row["name"]: row["inputs"] for row in netmark.list("schemes")}["content"]
        'image'
        >>> {row["name"]: row["default"] for row in netmark.list("schemes", "noise")}["sigma"]
        '0.25'
    """
    wanted = kind.strip().lower()
    if wanted not in KINDS:
        raise unknown("list", kind, KINDS)
    if wanted in ("archs", "datasets"):
        known = {item: entry.summary for item, entry in (architectures() if wanted == "archs" else datasets()).items()}
        if name is not None and name not in known:
            raise unknown(wanted[:-1], name, known)
        return [{"name": item, "summary": summary} for item, summary in known.items() if name in (None, item)]
    methods: registry.Kind = "schemes" if wanted == "schemes" else "attacks"
    if name is None:
        inputs, paper = registry.modality_of_method, registry.paper
        return [
            {"name": item, "summary": summary, "inputs": inputs(methods, item) or "any", "paper": paper(methods, item)}
            for item, summary in registry.summaries(methods).items()
        ]
    links = [registry.find(methods, link) for link in (name.split("+") if methods == "attacks" else [name])]
    return [
        {
            "name": f"{link.name}.{option}" if len(links) > 1 else option,
            "default": "" if field.default is None else str(field.default),
            "summary": field.description or "",
            "paper": link.paper,
        }
        for link in links
        for option, field in link.model_fields.items()
    ]
