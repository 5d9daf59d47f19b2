"""The benchmarks and tools use the package's internals, and most of them are too slow to run here."""

import ast
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# Not the peers' environments, which lie in a hidden folder.
SCRIPTS = sorted(
    path.relative_to(ROOT).as_posix()
    for pattern in ("benchmarks/*.py", "benchmarks/[a-z]*/*.py", "tools/*.py")
    for path in ROOT.glob(pattern)
)


def names_used(source):
    """The dotted names of the project that a script imports, or looks up on something that it imported."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            imported |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
        elif isinstance(node, ast.Import):
            imported |= {each.asname or each.name: each.name for each in node.names}
    names = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in imported:
            names.add(f"{imported[node.value.id]}.{node.attr}")
    return {name for name in names if name.partition(".")[0] in ("stapes", "benchmarks")}


def missing(names):
    """The scripts themselves are not imported, since some need a peer's packages."""
    absent = []
    for name in sorted(names):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            absent.append(name)
    return absent


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_names_that_a_script_uses_exist(script):
    assert missing(names_used((ROOT / script).read_text())) == []


def test_a_name_that_is_gone_is_found():
    source = "from stapes import errors\ndef main():\n    from stapes.gone import a\n    errors.GoneError"
    assert missing(names_used(source)) == ["stapes.errors.GoneError", "stapes.gone.a"]


def test_the_gpu_check_imports_on_a_machine_without_the_servers_packages():
    absent = "aiohttp av fastapi jiwer msgspec psutil pydantic rich starlette transformers uvicorn"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))\n"
        "import benchmarks.gpu.__main__, stapes.ops.cuda.backend"
    )
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
