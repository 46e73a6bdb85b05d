"""The shape of the project itself."""

import subprocess
import sys
import tomllib
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

from support import generated_docs, source

ROOT = source.ROOT
MAY_IMPORT = {"protocol": set(), "gpu": {"protocol"}, "actors": {"protocol"}, "server": {"actors", "protocol"}}
MAY_NOT_USE = {"protocol": {"trio", "torch"}, "gpu": {"trio"}, "actors": {"torch"}, "server": {"torch"}}
LOADS_MODELS = {f"actors_engine.actors.{name}" for name in ("workers.runner", "workers.config_reader", "images.worker")}
HANDS_OUT_TENSORS = {"actors_engine.server.engine.logits", "actors_engine.server.python.outputs"}  # only on demand


@pytest.mark.parametrize("part", source.PARTS)
def test_imports_point_one_way(part):
    wrong = []
    for module in source.modules():
        if part_of(module) == part:
            allowed = {part, *MAY_IMPORT[part], *(["gpu"] if module in LOADS_MODELS else [])}
            for imported in source.imports_of(module):
                library = imported.split(".")[0]
                points_back = library == source.PACKAGE and part_of(imported) not in allowed
                if points_back or (library in MAY_NOT_USE[part] and module not in HANDS_OUT_TENSORS):
                    wrong.append(f"{module} imports {imported}")
    assert wrong == []


def part_of(module):
    return module.partition(".")[2].partition(".")[0]


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: source.imports_of(module) for module in source.modules()}
    TopologicalSorter(graph).prepare()  # its error lists a circle


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module in source.modules():
        for name in source.classes_of(module):
            homes[name].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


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
