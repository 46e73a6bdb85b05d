"""The shape of the project itself."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support import generated_docs

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {"protocol": set(), "gpu": {"protocol"}, "actors": {"protocol"}, "server": {"actors", "protocol"}}
MAY_NOT_USE = {"protocol": {"trio", "torch"}, "gpu": {"trio"}, "actors": {"torch"}, "server": {"torch"}}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    for path in (ROOT / part).rglob("*.py"):
        own = path.relative_to(ROOT)
        allowed = MAY_IMPORT[part] | ({"gpu"} if own == Path("actors/workers/runner.py") else set())
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(own.parts):
                assert node.module.split(".")[0] in allowed, own
            elif isinstance(node, ast.ImportFrom) and not node.level:
                assert node.module.split(".")[0] not in MAY_NOT_USE[part] | {"actors_engine"}, own
            elif isinstance(node, ast.Import):
                assert not {alias.name.split(".")[0] for alias in node.names} & MAY_NOT_USE[part], own


def test_every_package_is_shipped_and_nothing_else():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for part in MAY_IMPORT for path in (ROOT / part).rglob("*.py")}
    assert set(listed) == {"actors_engine", *(".".join(["actors_engine", *folder.parts]) for folder in folders)}
    assert [path.name for path in ROOT.glob("*.py")] == ["__init__.py"]


def test_a_plain_script_works_and_never_imports_torch(checkpoint, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, actors_engine\n"
        "[getattr(actors_engine, name) for name in actors_engine.__all__]\n"
        f"llm = actors_engine.LLM({str(checkpoint())!r})\n"
        "print(llm.generate('Hi').finished, 'torch' in sys.modules)\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True, timeout=120) == "True False\n"


def test_the_generated_parts_of_the_docs_are_current():
    for path, text in generated_docs.pages().items():
        assert path.read_text() == text, "run `make docs`"
