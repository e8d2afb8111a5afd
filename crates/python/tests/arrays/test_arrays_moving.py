"""Rows, lists, objects and decisions between ranks."""

import threading
import tracemalloc

import allfold
import numpy
import pytest
from allfold import InvalidArgumentError, MismatchError, arrays, sim
from arrays_support import assert_fails, assert_same, assert_shares, every_array, on_ranks, sample


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize("whole", every_array())
@pytest.mark.parametrize("ranks", [1, 3])
def test_an_array_is_spread_and_collected_unchanged(whole, ranks):
    root = ranks - 1

    def play(comm):
        rows = arrays.spread(comm, whole if comm.rank == root else None, root)
        assert rows.flags.c_contiguous and rows.flags.writeable and rows.flags.owndata
        return rows, arrays.collect(comm, whole[arrays.share(comm, len(whole))], root)

    spread, collected = zip(*on_ranks(ranks, play), strict=True)
    assert_shares(spread, whole)
    assert_same(collected[root], whole)
    assert collected[:root] == (None,) * root


def test_a_type_that_no_file_could_describe_is_kept():
    fields = {"names": ["whole", "low"], "formats": ["<u4", "u1"], "offsets": [0, 0]}
    whole = sample(5, numpy.dtype(fields, metadata={"unit": "m"}))
    found = on_ranks(2, lambda comm: arrays.spread(comm, whole))
    assert_shares(found, whole)
    assert found[1].dtype.metadata == {"unit": "m"}


def test_every_rank_can_collect_uneven_rows():
    parts = numpy.split(sample((9, 2)), [0, 7, 7])
    for whole in on_ranks(4, lambda comm: arrays.collect(comm, parts[comm.rank], None)):
        assert_same(whole, sample((9, 2)))


@pytest.mark.parametrize("items", [[], ["a"], [1, "two", None, {3: 4}, [5]], (1, 2), range(9)])
def test_a_list_is_spread_and_collected(items):
    def play(comm):
        own = arrays.spread(comm, items if comm.rank == 1 else None, 1)
        assert own == list(items[arrays.share(comm, len(items))])
        return arrays.collect(comm, own)

    assert on_ranks(3, play) == [list(items), None, None]


def test_contiguous_rows_are_not_copied_on_their_way():
    whole = sample((1024, 1024))
    for move in (arrays.spread, arrays.collect):
        tracemalloc.start()
        on_ranks(2, lambda comm, move=move: move(comm, whole))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < whole.nbytes * (1.2 if move is arrays.spread else 2.2)


def test_objects_are_broadcast_and_gathered():
    def play(comm):
        told = arrays.broadcast_object(comm, {"from": comm.rank, "long": bytes(600_000)}, 2)
        assert told == {"from": 2, "long": bytes(600_000)}
        assert arrays.gather_objects(comm, "x" * comm.rank, None) == ["", "x", "xx"]
        return arrays.gather_objects(comm, {comm.rank}, 1)

    assert on_ranks(3, play) == [None, [{0}, {1}, {2}], None]


def test_objects_are_sent_by_tag_and_to_oneself():
    def play(comm):
        arrays.send_object(comm, bytes(2_000_000), comm.rank, tag=9)
        assert arrays.receive_object(comm, comm.rank, tag=9) == bytes(2_000_000)
        arrays.send_object(comm, ("first", comm.rank), 1 - comm.rank, tag=1)
        arrays.send_object(comm, None, 1 - comm.rank, tag=2)
        return arrays.receive_object(comm, tag=2), arrays.receive_object(comm, tag=None)

    assert on_ranks(2, play) == [(None, ("first", 1)), (None, ("first", 0))]


def test_an_object_that_cannot_be_sent_fails_both_ends():
    def play(comm):
        if comm.rank == 1:
            arrays.send_object(comm, threading.Lock(), 0)
        arrays.receive_object(comm, 1)

    assert assert_fails(2, play, InvalidArgumentError, "cannot be pickled").blamed == (1,)


def test_a_plain_message_is_not_taken_for_an_object():
    def play(comm):
        comm.send(b"plain", 0)
        arrays.receive_object(comm)

    assert_fails(1, play, InvalidArgumentError, "not from send_object")


def test_all_agree_on_the_decision_of_the_root():
    asked = []

    def play(comm):
        made = arrays.agree(comm, lambda: asked.append(comm.rank) or "stop", root=1)
        return arrays.agree(comm, comm.rank == 0), made

    assert on_ranks(3, play) == [(True, "stop")] * 3
    assert asked == [1]
    assert_fails(3, lambda comm: arrays.agree(comm, lambda: 1 / 0), allfold.Error, "ZeroDivision")


def test_elections_are_shared_and_repeat_with_the_simulation():
    def elections(seed):
        first, *others = on_ranks(3, lambda comm: [arrays.elect(comm) for _ in range(24)], seed)
        assert others == [first, first]
        return first

    assert set(elections(1)) == {0, 1, 2}
    assert elections(1) == elections(1) != elections(2)


def test_a_seed_decides_an_election():
    def play(comm):
        return [arrays.elect(comm, seed=seed) for seed in range(12)]

    assert on_ranks(3, play, seed=1) == on_ranks(3, play, seed=2)
    assert set(on_ranks(3, play)[0]) == {0, 1, 2}


def on_rank_1(odd, usual):
    return lambda comm: odd if comm.rank == 1 else usual


@pytest.mark.parametrize(
    ("call", "data", "cause"),
    [
        (arrays.spread, numpy.float32(1), "no dimensions"),
        (arrays.spread, None, "NoneType"),
        (arrays.spread, numpy.array([{}, {}]), "refers to objects"),
        (arrays.spread, numpy.ma.masked_array([1, 2]), "mask"),
        (arrays.spread, [1, threading.Lock()], "cannot be pickled"),
        (arrays.collect, numpy.array(1), "no dimensions"),
        (arrays.collect, [lambda: 0], "cannot be pickled"),
        (arrays.broadcast_object, threading.Lock(), "cannot be pickled"),
        (arrays.gather_objects, threading.Lock(), "cannot be pickled"),
    ],
)
def test_what_one_rank_cannot_give_fails_all(call, data, cause):
    own = on_rank_1(data, [1])
    where = f"{call.__name__} failed on rank 1"
    error = assert_fails(3, lambda c: call(c, own(c), 1), InvalidArgumentError, where, cause)
    assert error.blamed == error.culprits == (1,)


@pytest.mark.parametrize(
    "call", [arrays.spread, arrays.collect, arrays.broadcast_object, arrays.gather_objects]
)
def test_what_a_rank_cannot_unpickle_fails_all(call):
    data = [Unloadable()] * 3
    assert_fails(3, lambda comm: call(comm, data), InvalidArgumentError, "cannot be unpickled")


@pytest.mark.parametrize(
    ("odd", "cause"),
    [(sample((2, 3), ">i4"), ">i4"), (sample((2, 4)), "(4,)"), ([1], "a list")],
)
def test_ranks_that_collect_unlike_rows_are_named(odd, cause):
    own = on_rank_1(odd, sample((2, 3)))
    error = assert_fails(3, lambda c: arrays.collect(c, own(c)), MismatchError, cause, "(3,)")
    assert error.blamed == (1,)


def test_wrong_roots_seeds_and_calls_fail_all():
    root, call = on_rank_1(2, 0), on_rank_1(arrays.collect, arrays.spread)
    assert_fails(3, lambda c: arrays.agree(c, 1, root(c)), MismatchError, "the root: rank 1 has 2")
    assert_fails(2, lambda c: arrays.agree(c, 1, root(c)), InvalidArgumentError, "from 0 to 1")
    assert_fails(3, lambda c: call(c)(c, [1]), MismatchError, "rank 1 has collect")
    assert_fails(3, lambda c: arrays.elect(c, seed=root(c)), MismatchError, "the seed")
    assert_fails(2, lambda c: arrays.elect(c, seed="x"), InvalidArgumentError, "integer")
    assert_fails(1, lambda c: arrays.share(c, -1), InvalidArgumentError, "number of rows")


def test_a_rank_without_the_memory_fails_all():
    vast = numpy.broadcast_to(numpy.zeros(1), (1 << 56,))
    assert_fails(2, lambda comm: arrays.spread(comm, vast), allfold.OutOfMemoryError, "rank 0")


def test_an_interrupted_rank_does_not_keep_the_others_waiting():
    def interrupt():
        raise KeyboardInterrupt

    def play(comm):
        with pytest.raises((KeyboardInterrupt, allfold.AbortedError)) as raised:
            arrays.agree(comm, interrupt)
        return raised.type

    assert on_ranks(2, play) == [KeyboardInterrupt, allfold.AbortedError]


def test_a_simulation_that_saves_and_loads_repeats(tmp_path):
    def play(comm):
        arrays.save_shards(comm, tmp_path / "x", sample(5, seed=comm.rank))
        return arrays.load(comm, tmp_path / "x").tolist(), arrays.elect(comm)

    assert sim.run(play, 3, seed=4) == sim.run(play, 3, seed=4)
