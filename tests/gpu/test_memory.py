import psutil
import pytest
import torch

from actors_engine import ConfigError
from actors_engine.gpu.memory import lazy_zeros
from actors_engine.protocol.host_limits import free_memory, usable_cores

MIB = 2**20


def write_control_groups(root, groups, files):
    for name, content in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}")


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
    write_control_groups(tmp_path, groups, files)
    assert free_memory(tmp_path) == 40 * MIB


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/system.slice/engine.service", {"system.slice/engine.service/cpu.max": "250000 100000"}),
        ("0::/team.slice/engine.service", {"team.slice/cpu.max": "300 100", "cpu.max": "max 100"}),
        ("0::/", {"cpu.max": "300 100"}),
        (
            "4:cpu,cpuacct:/unit\n2:memory:/other",
            {
                "cpu/unit/cpu.cfs_quota_us": 300,
                "cpu/unit/cpu.cfs_period_us": 100,
                "cpu/other/cpu.cfs_quota_us": 100,
                "cpu/other/cpu.cfs_period_us": 100,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100,
            },
        ),
    ],
    ids=["a systemd unit", "its slice", "a container", "cgroup-v1"],
)
def test_a_quota_of_cpu_time_is_respected(tmp_path, monkeypatch, groups, files):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    write_control_groups(tmp_path, groups, files)
    assert usable_cores(tmp_path) == 3


def test_memory_is_taken_only_as_it_is_written():
    before = psutil.Process().memory_info().rss
    pool = lazy_zeros([1024, MIB], torch.uint8, huge_pages=True)
    pool[:32] = 1
    assert 30 * MIB < psutil.Process().memory_info().rss - before < 100 * MIB


def test_what_cannot_be_had_names_the_options_to_lower():
    with pytest.raises(ConfigError, match=r"cannot set aside 1073741824\.0 GiB of memory; lower max_batch_size"):
        lazy_zeros([2**60], torch.uint8)
