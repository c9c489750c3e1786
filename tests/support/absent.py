"""Python processes for which some packages are not installed."""

import os
import tempfile
from pathlib import Path

START_UP = """
import sys
from importlib.machinery import PathFinder


class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {modules!r} else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
"""


def without(*modules):
    """Variables for `cli.spawn`. They also hold when the process restarts itself, and for its children."""
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    (folder / "sitecustomize.py").write_text(START_UP.format(modules=modules))
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}
