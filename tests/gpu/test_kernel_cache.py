import ctypes

import pytest
from numba import types

from actors_engine.gpu.kernels.cpu import jit


def store_seven(out):
    out[0] = 7


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: bytes(len(data))])
def test_a_damaged_file_is_compiled_again(tmp_path, monkeypatch, suffix, damage):
    def start():
        compiled = jit.compile_native.__wrapped__(store_seven, types.CPointer(types.int64))
        compiled.ctypes(ctypes.byref(out := ctypes.c_int64()))
        return out.value, compiled.cache_hits

    monkeypatch.setattr(jit, "cache_folder", lambda: tmp_path)
    assert [start(), start()] == [(7, 0), (7, 1)]
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert [start(), start()] == [(7, 0), (7, 1)]
