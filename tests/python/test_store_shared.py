"""`init_shared`, and what a forked child sees of the store's memory."""

import gc
import os
import sys

import numpy as np
import pytest

import gradkv
from support.processes import run
from support.threads import on_each_worker

SIZE = 50_000
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_workers_share_a_value_and_keep_their_edits_until_the_next_result(tmp_path):
    def train(kv):
        large, small = kv.init_shared(
            ["w", "b"], [np.full(n, 5 + kv.rank, "f4") for n in (SIZE, 3)]
        )
        kv.set_optimizer(gradkv.SGD(lr=1))
        large[kv.rank] = 100
        kv.barrier()
        assert np.flatnonzero(large != 5).tolist() == [kv.rank]
        assert set(kv.pull("w")) == {5}
        kv.save(tmp_path)
        kv.pushpull(["w", "b"], [np.ones(SIZE, "f4"), np.ones(3, "f4")], out=[large, small])
        assert set(large) == set(small) == set(kv.pull("w")) == {2}
        kv.load(tmp_path)
        assert set(kv.pull("w", large)) == {5}
        return kv.memory()[0]["weights"]

    assert sum(on_each_worker(3, train)) == 4 * (SIZE + 3)


def test_with_no_page_map_each_worker_has_a_copy():
    script = 'mount --bind /dev/null /proc/$$/pagemap && exec "$@"'
    hidden = ("unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh")
    if run(*hidden, "true").returncode != 0:
        pytest.skip("no mount namespace can be made here")
    program = """if True:
        import gradkv, numpy
        kv = gradkv.create("local")
        w = kv.init_shared("w", numpy.ones(4, "f4"))
        w[0] = 9
        kv.pushpull("w", numpy.full(4, 2, "f4"), out=w)
        print(w.tolist(), kv.memory()[0]["gradients"])"""
    done = run(*hidden, sys.executable, "-c", program, env={"GRADKV_LOG": "info"})
    assert done.stdout == "[2.0, 2.0, 2.0, 2.0] 16\n"
    assert "each worker keeps its own" in done.stderr


def test_a_refused_init_leaves_nothing_behind():
    with gradkv.create("local", memory_limit=2 * SIZE) as kv:
        with pytest.raises(gradkv.Error, match="memory_limit"):
            kv.init_shared("w", np.ones(SIZE, "f4"))
        assert kv.memory()[0]["total"] == 0
        assert kv.init_shared("w", np.ones(3, "f4")).tolist() == [1, 1, 1]
        assert kv.init_shared("none", np.ones(0, "f4")).shape == (0,)


@pytest.mark.parametrize("size", [3, SIZE])
def test_each_child_keeps_what_it_was_forked_with(size):
    kv = gradkv.create("local")
    shared, out, gradient = kv.init_shared("w", np.zeros(size, "f4")), *map(kv.empty, [size] * 2)
    wait, go = os.pipe()
    children = []
    for value in (1, 2, 3):
        gradient[:] = value
        kv.pushpull("w", gradient, out=[shared, out])
        for later in (0, 10):  # With no call of the store between two forks.
            gradient[-1] += later
            expected = [each.copy() for each in (shared, out, gradient)]
            if not (child := os.fork()):
                os.read(wait, 1)
                os._exit(int(not np.array_equal([shared, out, gradient], expected)))
            children.append(child)
        assert set(shared) == set(out) == {value}
    kv.close()
    del shared, out, gradient, kv
    gc.collect()
    os.write(go, bytes(len(children)))
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 6
