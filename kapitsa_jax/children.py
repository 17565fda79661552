"""What the Python processes that we start inherit."""

import os
import sys


def child_environment() -> dict[str, str]:
    """With it, a child imports the same code as this process."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
