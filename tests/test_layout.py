"""The package stays small enough at each level to be read at a glance. import-linter checks its imports."""

import tomllib
from pathlib import Path

import stapes

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/stapes"


def test_no_folder_has_too_many_modules():
    sizes = {init.parent: len(list(init.parent.glob("*.py"))) for init in PACKAGE.rglob("__init__.py")}
    assert sizes[PACKAGE] <= 6
    assert {folder: size for folder, size in sizes.items() if size > 16} == {}


def test_the_package_and_its_build_state_the_same_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert stapes.__version__ == project["version"]
