"""Usage: kapitsa diff FIRST SECOND

Compares two saved snapshots leaf by leaf, and names the first layer and position that differ.
The exit status is 0 if they are the same, 1 if they differ and 2 if one cannot be read.
"""

import os
import sys

from kapitsa_jax.errors import SnapshotError
from kapitsa_jax.library.comparison import compare
from kapitsa_jax.library.snapshot import load_snapshot


def main(arguments: list[str]) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # orbax starts JAX, which would claim a GPU's memory.
    try:
        if len(arguments) != 2:
            raise SnapshotError("kapitsa diff takes the folders of two saved snapshots.")
        comparison = compare(*map(load_snapshot, arguments))
    except SnapshotError as error:
        print(f"kapitsa: {error}", file=sys.stderr)
        sys.exit(2)
    print(comparison)
    sys.exit(0 if comparison.same else 1)
