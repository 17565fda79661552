"""The prefix tree and its eviction order, against a trivial model."""

import hashlib

from hypothesis import given, settings
from hypothesis import strategies as st

from kapitsa_jax.cache.eviction import ComputePerByte, LeastRecentlyUsed, staleness
from kapitsa_jax.cache.keys import hash_prefix, root_key
from kapitsa_jax.cache.nodes import CheckpointUsage
from kapitsa_jax.cache.return_times import ReturnTimes
from kapitsa_jax.cache.tree import Tree
from tests.standin import join, tokens

ROOT = root_key(b"model", "")
quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
paths = st.lists(st.integers(0, 1), min_size=1, max_size=6).map(tuple)


def prefix(path):
    return hash_prefix(ROOT, join(*([symbol] * 64 for symbol in path)))


def add(tree, path, used, snapshot=(0, 0), **usage):
    chain = prefix(path)
    depth = tree.match(chain.keys, len(path))
    block = tree.find(chain.keys, depth)
    for _ in path[depth:]:
        block = tree.add_block(block, chain, 0)
    return block.checkpoint or tree.add_checkpoint(
        block, snapshot, CheckpointUsage(used=used, **usage)
    )


def evict_all(tree, now):
    order = []
    while victim := next(tree.victims(now), None):
        order.append(victim)
        tree.remove(victim)
    return order


def test_keys_are_the_documented_chain_over_whole_blocks():
    prompt = tokens(0, 150)
    first = hashlib.sha256(ROOT + prompt[:64].astype("<i4").tobytes()).digest()
    second = hashlib.sha256(first + prompt[64:128].astype("<i4").tobytes()).digest()
    assert hash_prefix(ROOT, prompt).keys == [first, second]
    assert len({root_key(b"a", "b"), root_key(b"ab", ""), root_key(b"", "ab")}) == 3


@quick
@given(st.lists(st.tuples(st.sampled_from(["add", "add", "remove", "hold", "release"]), paths)))
def test_the_tree_holds_exactly_what_checkpoints_and_holders_need(operations):
    tree, checkpoints, held = Tree(LeastRecentlyUsed()), {}, []
    for now, (operation, path) in enumerate(operations):
        if operation == "add":
            checkpoints[path] = add(tree, path, now)
        elif operation == "remove" and checkpoints:
            tree.remove(checkpoints.pop(min(checkpoints, key=lambda p: (p < path, p))))
        elif operation == "hold" and (block := tree.find(prefix(path).keys, len(path))):
            tree.hold(block)
            held.append((path, block))
        elif operation == "release" and held:
            tree.release(held.pop(len(path) % len(held))[1])
        pinned = {p[:n] for p, _ in held for n in range(1, len(p) + 1)}
        needed = pinned | {p[:n] for p in checkpoints for n in range(1, len(p) + 1)}
        assert (tree.pages, tree.held) == (len(needed) + 2 * len(checkpoints), len(pinned))
        depths = range(len(path), 0, -1)
        assert tree.match(prefix(path).keys, 9) == sum(path[:n] in needed for n in depths)
        along = [checkpoints[path[:n]] for n in depths if path[:n] in checkpoints]
        assert list(tree.along(prefix(path).keys, 9)) == along
        by_age = sorted(checkpoints.values(), key=lambda checkpoint: checkpoint.usage.used)
        assert list(tree.victims(now)) == by_age


@quick
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 600)), min_size=2, max_size=8))
def test_a_conversation_is_thinned_before_its_newest_checkpoint_goes(turns):
    tree, path, now = Tree(ComputePerByte(ReturnTimes())), (), 0
    for blocks, seconds in turns:
        path, now = path + (0,) * blocks, now + seconds
        newest = add(tree, path, now, snapshot=(0,) * 25)
    assert evict_all(tree, now + 1)[-1] is newest


def test_a_shared_checkpoint_outlasts_old_ones_that_were_used_later():
    tree, head = Tree(ComputePerByte(ReturnTimes())), (0,) * 20
    shared = add(tree, head, used=0)
    old = add(tree, head + (1,) * 20, used=50)
    add(tree, head + (1,) * 40, used=60)
    add(tree, head + (2,) * 40, used=60)
    order = evict_all(tree, now=100)
    assert order[0] is old and order[1] is not shared


def test_compute_saved_per_byte_outweighs_a_little_age_but_not_a_lot():
    for long_used, first_to_go in ((80, "short"), (-3000, "long")):
        tree = Tree(ComputePerByte(ReturnTimes()))
        both = {
            "long": add(tree, (0,) * 200, long_used, snapshot=(0,) * 25),
            "short": add(tree, (1,), 90, snapshot=(0,) * 25),
        }
        assert next(tree.victims(100)) is both[first_to_go]


def test_the_order_survives_many_touches():
    tree = Tree(LeastRecentlyUsed())
    checkpoints = [add(tree, (symbol,), 0) for symbol in range(5)]
    for now in range(1000):
        tree.touch(checkpoints[now * 2 % 5], now)
    assert list(tree.victims(1000)) == [checkpoints[index] for index in (0, 2, 4, 1, 3)]


@quick
@given(
    st.lists(st.floats(0.001, 1e4), max_size=30),
    st.lists(st.tuples(st.floats(0, 2e4), st.integers(1, 9), st.integers(0, 1)), max_size=20),
)
def test_the_order_is_by_staleness_whatever_has_been_learned(pauses, checkpoints):
    returns, now = ReturnTimes(), 1e5
    for number, pause in enumerate(pauses):
        returns.leave(key := bytes([number]), bool(number % 2), now - pause)
        returns.arrive([key], now)
    tree = Tree(policy := ComputePerByte(returns))
    for number, (idle, blocks, turns) in enumerate(checkpoints):
        add(tree, (number,) * blocks, now - idle, turns=turns)
    order = [staleness(policy, victim, now) for victim in tree.victims(now)]
    assert len(order) == len(checkpoints) and order == sorted(order, reverse=True)


@quick
@given(st.lists(st.tuples(st.sampled_from(["add", "add", "remove", "use", "hint"]), paths)))
def test_the_order_follows_every_change_of_the_tree(operations):
    tree = Tree(policy := ComputePerByte(ReturnTimes()))
    for now, (operation, path) in enumerate(operations):
        keys = prefix(path).keys
        if operation == "add":
            add(tree, path, now, snapshot=(0,) * 4)
        elif nearest := next(tree.along(keys, len(path)), None):
            if operation == "remove":
                tree.remove(nearest)
            else:
                tree.use(keys, nearest.depth, {1, 3} if operation == "hint" else (), now, hit=True)
        order = [staleness(policy, victim, now) for victim in tree.victims(now)]
        assert order == sorted(order, reverse=True)


@quick
@given(st.lists(paths, max_size=6), paths, st.integers(0, 383))
def test_a_tree_gives_the_keys_that_hashing_does(cached, path, changed):
    tree = Tree(LeastRecentlyUsed())
    for each in cached:
        add(tree, each, 0)
    same = join(*([symbol] * 64 for symbol in path), [0] * 5)
    edited = same.copy()
    edited[changed % len(edited)] = 7
    for root, prompt in ((ROOT, same), (ROOT, edited), (root_key(b"model", "salt"), same)):
        found, hashed = tree.prefix(root, prompt), hash_prefix(root, prompt)
        assert (found.root, found.keys, found.tokens) == (root, hashed.keys, hashed.tokens)
