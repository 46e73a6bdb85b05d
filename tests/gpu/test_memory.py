import psutil
import pytest
import torch

from actors_engine import ConfigError
from actors_engine.gpu.memory import free_memory, lazy_zeros

MIB = 2**20


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (
            "0::/pod/app\n",
            {
                "pod/app/memory.max": "max",
                "pod/app/memory.current": 1,
                "pod/app/memory.stat": "",
                "pod/memory.max": 100 * MIB,
                "pod/memory.current": 70 * MIB,
                "pod/memory.stat": f"anon 5\ninactive_file {10 * MIB}\n",
            },
        ),
        (
            "3:cpu:/\n2:memory:/not/mounted/here\n",
            {
                "memory/memory.limit_in_bytes": 100 * MIB,
                "memory/memory.usage_in_bytes": 70 * MIB,
                "memory/memory.stat": f"total_inactive_file {10 * MIB}\n",
            },
        ),
    ],
    ids=["cgroup-v2", "cgroup-v1"],
)
def test_a_containers_limit_is_respected(tmp_path, groups, files):
    for name, content in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}")
    assert free_memory(tmp_path) == 40 * MIB


def test_memory_is_taken_only_as_it_is_written():
    before = psutil.Process().memory_info().rss
    pool = lazy_zeros([1024, MIB], torch.uint8, huge_pages=True)
    pool[:32] = 1
    assert 30 * MIB < psutil.Process().memory_info().rss - before < 100 * MIB


def test_what_cannot_be_had_names_the_options_to_lower():
    with pytest.raises(ConfigError, match=r"cannot set aside 1073741824\.0 GiB of memory; lower max_batch_size"):
        lazy_zeros([2**60], torch.uint8)
