"""How often honest models are accused under `spread`, over many keys. Give it folders that spread_table.py filled.

A key's signs are the only part that its secret draws after the claim is fixed, so each further secret gives a valid key
for the same claim. Honest models are the owner's own unmarked one, and those of every other seed, marked or not.
"""

import argparse
import secrets
from dataclasses import replace
from pathlib import Path

from common import table

import netmark
from netmark.schemes._base import Challenge
from netmark.schemes._spread.signs import finding
from netmark.schemes.spread import Spread
from netmark.suspects import as_suspect

LEVELS = 0.5, 0.05, 0.01, 0.001


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--secrets", type=int, default=100)
    args = parser.parse_args()

    scheme, found = Spread(), []
    for folder in args.folders:
        for path in folder.glob("*/owner.key"):
            key = netmark.Key.load(path)
            fresh = [replace(key, secret=secrets.token_bytes(32)) for _ in range(args.secrets - 1)]
            for model in set(folder.glob("*/*.safetensors")) - {path.with_name("marked.safetensors")}:
                directions = scheme.directions(as_suspect(model, key.classes), key, Challenge())
                found += [10 ** finding(directions, each, 1).log10_p for each in (key, *fresh)]
    shares = [f"{sum(p <= level for p in found) / len(found):.4f}" for level in LEVELS]
    table(["Pairs", *(f"p <= {level}" for level in LEVELS), "Smallest p"], [[len(found), *shares, f"{min(found):.2g}"]])


if __name__ == "__main__":
    main()
