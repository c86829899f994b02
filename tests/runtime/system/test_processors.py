"""Cores and their hardware threads."""

from kilnc.runtime.system.processors import by_core, pinning_order


def test_siblings_count_once_and_caches_stay_together(tmp_path):
    for processor in range(8):  # Two threads on each of four cores. Odd cores share one cache.
        core = processor % 4
        lists = {"topology/thread_siblings_list": f"{core},{core + 4}"}
        lists["cache/index3/shared_cpu_list"] = ["0,2,4,6", "1,3,5,7"][core % 2]
        for name, text in lists.items():
            (path := tmp_path / f"cpu{processor}" / name).parent.mkdir(parents=True)
            path.write_text(text + "\n")
    assert pinning_order(by_core(frozenset(range(8)), tmp_path)) == [0, 2, 1, 3, 4, 6, 5, 7]
    assert by_core(frozenset({4, 1, 5}), tmp_path) == [[4], [1, 5]]


def test_without_a_topology_each_processor_is_a_core(tmp_path):
    assert by_core(frozenset({3, 0}), tmp_path) == [[0], [3]]
