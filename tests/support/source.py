"""The package's source, read without importing it."""

import ast
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = "actors_engine"
PARTS = ("protocol", "gpu", "actors", "server")


@cache
def modules():
    """Each module's path and syntax tree, by its full name."""
    found = {}
    for path in [ROOT / "__init__.py", *(path for part in PARTS for path in sorted((ROOT / part).rglob("*.py")))]:
        parts = path.relative_to(ROOT).with_suffix("").parts
        found[".".join([PACKAGE, *parts]).removesuffix(".__init__")] = path, ast.parse(path.read_bytes())
    return found


def imports_of(module):
    """The full names of the modules that it imports, also inside functions and under `TYPE_CHECKING`."""
    path, tree = modules()[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level or node.module.split(".")[0] != PACKAGE, f"{module} must use relative imports"
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                imported.add(submodule if submodule in modules() else source)
    return imported


def classes_of(module):
    _, tree = modules()[module]
    return [node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
