"""Reading the machine's description from Linux's files."""

from kilnc.base.system.linux import Linux


def test_siblings_count_once_and_caches_stay_together(tmp_path):
    for processor in range(8):  # Two threads on each of four cores. Odd cores share one cache.
        core = processor % 4
        lists = {"topology/thread_siblings_list": f"{core},{core + 4}"}
        lists["cache/index3/shared_cpu_list"] = ["0,2,4,6", "1,3,5,7"][core % 2]
        for name, text in lists.items():
            (path := tmp_path / f"sys/devices/system/cpu/cpu{processor}" / name).parent.mkdir(
                parents=True
            )
            path.write_text(text + "\n")
    assert Linux(tmp_path).cores(frozenset(range(8))) == [[0, 4], [2, 6], [1, 5], [3, 7]]
    assert Linux(tmp_path).cores(frozenset({4, 1, 5})) == [[4], [1, 5]]


def test_without_a_topology_each_processor_is_a_core(tmp_path):
    assert Linux(tmp_path).cores(frozenset({3, 0})) == [[0], [3]]
