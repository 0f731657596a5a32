from dataclasses import dataclass

from agentguard.prediction.history import History, PoolState, pool_states


@dataclass
class Watched:
    name: str = "gpu"
    slots: int = 4
    shared: bool = False
    in_use: int = 4
    waiting: int = 36


def test_pools_of_one_name_are_added_up_and_keep_their_size_when_idle(store):
    pools, histories = [Watched(), Watched(waiting=1)], [History(store), History(store)]

    def report():
        for pool, history in zip(pools, histories, strict=True):
            history.watch_pool(pool)
            assert history.flush()
        return pool_states(store)

    assert report() == [PoolState("gpu", 4, False, 2, 8, 37)]
    for pool in pools:
        pool.in_use = pool.waiting = 0
    assert report() == [PoolState("gpu", 4, False, 0, 0, 0)]
    assert len(store.blob_keys("pools/")) == 2


def test_what_a_process_said_long_ago_gives_only_the_size(store):
    store.put_blob("pools/1/name/1700000000.000000-gone", b'["gpu", 4, false, 4, 36]')
    assert pool_states(store) == [PoolState("gpu", 4, False, 0, 0, 0)]
