from kilnc.base.target import find_target


def test_many_threads_share_the_sockets_bandwidth():
    one, many = (find_target("x86-64-v3", threads) for threads in (1, 64))
    assert one.memory_bandwidth == one.core.memory_bandwidth
    assert 64 * many.memory_bandwidth == many.core.socket_bandwidth < 64 * one.memory_bandwidth
