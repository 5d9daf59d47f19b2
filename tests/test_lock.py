"""constraints.txt, which gives a fresh machine the versions that were tested."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]


def test_every_dependency_is_locked_at_a_version_that_the_project_allows():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if line[0] != "#"]
    locked = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    for wanted in (
        Requirement(line) for group in [settings["build-system"]["requires"], *groups] for line in group
    ):
        if wanted.name != project["name"]:
            assert locked[canonicalize_name(wanted.name)] in wanted.specifier, f"{wanted}: run `make lock`"
