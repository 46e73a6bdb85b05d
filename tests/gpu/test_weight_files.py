"""Tensors are mapped from a safetensors file, and must be what the library itself reads."""

import gc
import json
import struct
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from actors_engine import ConfigError
from actors_engine.gpu.weights.files import DTYPES, list_tensors
from actors_engine.gpu.weights.tensors import Weights

SHAPES = (3, 5), (), (0, 4), (2, 1, 7)


def random_tensor(shape, dtype):
    data = torch.randint(2 if dtype == torch.bool else 256, (*shape, dtype.itemsize), dtype=torch.uint8)
    return data.view(dtype).view(shape)


def contents(tensor):
    return tensor.dtype, tensor.shape, tensor.clone().reshape(-1).view(torch.uint8).tolist()


def read_all(file):
    return {entry.name: contents(entry.read()) for entry in list_tensors([str(file)])}


def write_by_hand(file, header, data):
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_every_dtype_and_shape_is_read_as_it_was_saved(tmp_path):
    torch.manual_seed(0)
    saved = {f"{shape} {name}": random_tensor(shape, dtype) for name, dtype in DTYPES.items() for shape in SHAPES}
    save_file(saved, tmp_path / "file", metadata={"format": "pt"})
    assert read_all(tmp_path / "file") == {name: contents(tensor) for name, tensor in saved.items()}


@pytest.mark.parametrize("padding", range(4))
def test_tensors_need_be_neither_aligned_nor_in_the_order_of_the_header(tmp_path, padding):
    header = {
        "a": {"dtype": "F32", "shape": [2], "data_offsets": [3, 11]},
        "b" + "_" * padding: {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
        "c": {"dtype": "BF16", "shape": [1, 2], "data_offsets": [11, 15]},
    }
    write_by_hand(tmp_path / "file", header, bytes(range(15)))
    expected = {name: contents(tensor) for name, tensor in load_file(tmp_path / "file").items()}
    assert read_all(tmp_path / "file") == expected


@pytest.mark.parametrize(("offsets", "size"), [([1, 3], 3), ([0, 2], 3), ([0, 2], 1), ([0, 3], 3)])
def test_a_file_with_a_gap_or_of_another_size_is_refused(tmp_path, offsets, size):
    """A tensor's place is worked out from the sizes, which relies on this."""
    write_by_hand(tmp_path / "file", {"a": {"dtype": "U8", "shape": [2], "data_offsets": offsets}}, bytes(size))
    with pytest.raises(ConfigError, match="damaged or incomplete"):
        list_tensors([str(tmp_path / "file")])


@pytest.mark.parametrize(("dtype", "size"), [("F4", 4), ("F6_E2M3", 6), ("F6_E3M2", 6)])
def test_a_dtype_of_less_than_a_byte_is_refused_only_if_it_is_read(tmp_path, dtype, size):
    header = {
        "a": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]},
        "b": {"dtype": dtype, "shape": [8], "data_offsets": [2, 2 + size]},
    }
    write_by_hand(tmp_path / "file", header, bytes(range(2 + size)))
    plain, packed = list_tensors([str(tmp_path / "file")])
    assert plain.read().tolist() == [0, 1]
    with pytest.raises(ConfigError, match=f"tensor b in file has the dtype {dtype}"):
        packed.read()


def test_a_file_that_is_cut_short_after_it_was_listed_is_named(tmp_path):
    save_file({"a": torch.ones(100)}, tmp_path / "file")
    (entry,) = list_tensors([str(tmp_path / "file")])
    (tmp_path / "file").write_bytes(b"short")
    with pytest.raises(ConfigError, match="cannot read tensor a in file"):
        entry.read()


def test_a_small_tensor_keeps_its_values_when_the_file_is_overwritten(tmp_path):
    save_file({"a": torch.ones(4)}, tmp_path / "file")
    kept = Weights(list_tensors([str(tmp_path / "file")]), torch.float32, lambda *_: None).tensor("a", 4)
    with (tmp_path / "file").open("r+b") as file:
        file.seek(-16, 2)
        file.write(bytes(16))
    assert kept.tolist() == [1, 1, 1, 1]


def test_reading_leaves_no_objects_behind(tmp_path):
    def blocks_after_reading():
        for entry in list_tensors([str(tmp_path / "file")]):
            entry.read()
            entry.read(slice(1, 3))
        gc.collect()
        return sys.getallocatedblocks()

    count = 1000
    save_file({str(number): torch.ones(4) for number in range(count)}, tmp_path / "file")
    first = blocks_after_reading()
    assert blocks_after_reading() - first < count
