"""Variations on a saved model's folder."""

import json
import shutil

from stapes.models.files import ModelFiles
from stapes.models.registry import open_family


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def renamed(original, folder, changes=None):
    """The family of a copy, with `changes` to its JSON files by their names."""
    shutil.copytree(original, folder)
    for name, fields in (changes or {}).items():
        edit_json(folder / name, **fields)
    return open_family(ModelFiles(str(folder)))
