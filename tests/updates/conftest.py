import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """Each reload collects garbage, and the runners here are threads of a process that is full of other objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    """Lists the files of weights that engines keep for themselves."""
    monkeypatch.setattr("actors_engine.server.engine.weight_copies.cache_home", lambda: tmp_path / "home")
    return lambda: sorted(path for path in (tmp_path / "home").rglob("*") if path.suffix in (".safetensors", ".gguf"))
