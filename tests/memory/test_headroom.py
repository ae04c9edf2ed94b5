"""How much memory the process may still take, read from files as the kernel writes them."""

import pytest
from processes import run_forked

from mkldnn_bn._native.library import _C

V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"
STRICT = "proc/sys/vm/overcommit_memory"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, (8192, 4096)),
        ({f"{V2}/a/b/memory.max": "max"}, (8192, 4096)),
        ({f"{V2}/a/b/memory.max": 3000, f"{V2}/a/b/memory.current": 1000}, (3000, 2000)),
        ({f"{V2}/a/memory.high": 3000, f"{V2}/a/memory.current": 3500}, (3000, 0)),
        (
            {
                f"{V2}/memory.max": 3000,
                f"{V2}/memory.current": 2500,
                f"{V2}/memory.stat": "anon 1\ninactive_file 2000",
            },
            (3000, 2500),
        ),
        ({f"{V1}/c/memory.limit_in_bytes": 2**63 - 4096}, (8192, 4096)),
        (
            {f"{V1}/c/memory.limit_in_bytes": 6000, f"{V1}/c/memory.usage_in_bytes": 5000},
            (6000, 1000),
        ),
        (
            {
                f"{V2}/memory.max": 3200,
                f"{V2}/memory.current": 3000,
                f"{V2}/memory.stat": "file_dirty 70\nfile_writeback 30\n"
                "inactive_file 5\nactive_file 2795",
            },
            (3200, 2900),
        ),
        (
            {
                f"{V1}/memory.limit_in_bytes": 2**63 - 4096,
                f"{V1}/memory.usage_in_bytes": 700,
                f"{V1}/memory.stat": "hierarchical_memory_limit 800\n"
                "total_dirty 100\ntotal_active_file 500",
            },
            (800, 500),
        ),
        *(
            (
                {"proc/self/cgroup": f"4:{names}:/c", f"{V1}/c/memory.limit_in_bytes": 600},
                (600, 600),
            )
            for names in ("cpuset,memory", "memory,pids", "cpu,memory,pids")
        ),
        ({STRICT: 1}, (8192, 4096)),
        ({STRICT: 2}, (7168, 3072)),
        ({STRICT: 2, "proc/sys/vm/admin_reserve_kbytes": 1}, (7168, 2048)),
        ({"offered": 2000}, (8192, 2096)),
        ({"offered": 500, STRICT: 2}, (7168, 3072)),
    ],
)
def test_headroom_is_the_least_that_the_machine_and_the_cgroups_allow(files, expected, tmp_path):
    machine = {
        "proc/meminfo": "MemTotal:  8 kB\nMemFree: 1 kB\nMemAvailable:  4 kB\n"
        "CommitLimit: 7 kB\nCommitted_AS: 4 kB",
        "proc/self/cgroup": "4:memory:/c\n0::/a/b",
    }
    for name, text in {**machine, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert _C.headroom(str(tmp_path), files.get("offered", 0)) == expected


def test_limit_on_data_counts(tmp_path):
    code = f"""
        import resource
        from mkldnn_bn._native.library import _C
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 40, resource.RLIM_INFINITY))
        print(_C.headroom({str(tmp_path)!r}, 0)[0])
    """
    assert int(run_forked(code).stdout) == 1 << 40
