import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from support import (
    assert_close,
    assert_same_bits,
    distinct,
    fails_at_run_time,
    make_mesh,
    on_each,
    run,
)

import jaxcoll


def model(x, splits, capacity, align=1, pad_empty=False):
    """What dispatch gives each rank of one group: rows, splits, offsets and group sizes."""
    ranks, experts = len(x), splits.shape[1] // len(x)
    starts = np.cumsum(splits, 1) - splits
    results = []
    for rank in range(ranks):
        rows, at = np.zeros((capacity, *x.shape[2:]), x.dtype), 0
        counts, offsets, sizes = [], [], []
        for expert in range(rank * experts, (rank + 1) * experts):
            first = at
            for source in range(ranks):
                count, start = splits[source, expert], starts[source, expert]
                rows[at : at + count] = x[source, start : start + count]
                counts.append(count)
                offsets.append(at)
                at += count
            sizes.append(max(-((first - at) // align), int(pad_empty)) * align)
            at = first + sizes[-1]
        results.append((rows, counts, offsets, sizes))
    return [np.array(column) for column in zip(*results, strict=True)]


def round_trip(axis, **options):
    def program(x, splits):
        rows, routing = jaxcoll.dispatch(x, splits, axis, **options)
        back = jaxcoll.combine(rows, routing, axis)
        return rows, routing.splits, routing.offsets, routing.group_sizes, back

    return program


def check_round_trip(mesh, axis, groups, x, splits, **options):
    *middle, back = run(round_trip(axis, **options), mesh, x, splits)
    for members in groups:
        for actual, expected in zip(
            middle, model(x[members], splits[members], **options), strict=True
        ):
            np.testing.assert_array_equal(actual[members], expected)
    sent = np.arange(x.shape[1]) < splits.sum(1, keepdims=True)
    assert_same_bits(back, np.where(sent[..., None], x, np.zeros_like(x)))


def test_the_documented_example(backend):
    x = np.array([range(10, 16), range(20, 26)])
    splits = np.array([[2, 1, 0, 3], [3, 2, 0, 1]])
    program = round_trip("x", capacity=12, align=4, pad_empty=True)
    assert [result.tolist() for result in run(program, make_mesh(2), x, splits)] == [
        [[10, 11, 20, 21, 22, 0, 0, 0, 12, 23, 24, 0], [0, 0, 0, 0, 13, 14, 15, 25, 0, 0, 0, 0]],
        [[2, 3, 1, 2], [0, 0, 3, 1]],
        [[0, 2, 8, 9], [0, 0, 4, 7]],
        [[8, 4], [4, 4]],
        x.tolist(),
    ]


@pytest.mark.parametrize("axis", ["x", "y"])
@settings(max_examples=4)
@given(st.integers(0, 999), st.sampled_from([1, 3]), st.sampled_from([1, 4]), st.booleans())
def test_skewed_routing_in_sub_groups_of_a_shuffled_mesh(backend, axis, seed, experts, align, pad):
    mesh = make_mesh(2, 4, seed=seed)
    positions = np.arange(8).reshape(2, 4)
    rng = np.random.default_rng(seed)
    odds = rng.dirichlet([0.3] * mesh.shape[axis] * experts)
    splits = np.stack([rng.multinomial(count, odds) for count in rng.choice([0, 5, 9], 8)])
    groups = positions if axis == "y" else positions.T
    options = {"capacity": 48, "align": align, "pad_empty": pad}
    check_round_trip(mesh, axis, groups, distinct(8, 9, 3), splits, **options)


def test_64_experts_on_each_rank_and_ranks_with_nothing(backend):
    splits = np.random.default_rng(0).integers(0, 3, (3, 3 * 64))
    splits[1], splits[:, 128:] = 0, 0
    x = (distinct(3, 260, 2) % 251).astype(jnp.bfloat16)
    check_round_trip(make_mesh(3), "x", [np.arange(3)], x, splits, capacity=300)


def test_new_counts_need_no_new_program_and_rows_may_change():
    def program(x, splits):
        rows, routing = jaxcoll.dispatch(x, splits, "x", capacity=8)
        return jaxcoll.combine(rows.sum(1).astype(jnp.int16), routing, "x")

    mapped = on_each(program, make_mesh(2))
    for splits in [[4, 0], [1, 3]], [[0, 4], [0, 4]]:
        assert_same_bits(
            mapped(distinct(2, 4, 3), np.array(splits)), distinct(2, 4, 3).sum(2, np.int16)
        )
    assert mapped._cache_size() == 1


def moe(tokens, weights, experts, ids):
    rows, routing = jaxcoll.dispatch_topk(tokens, ids, "x", num_experts=6, capacity=40, align=2)
    return jaxcoll.combine_topk(
        lax.ragged_dot(rows, experts, routing.group_sizes), weights, routing, "x"
    )


def plain_moe(tokens, weights, experts, ids):
    chosen = experts.reshape(6, *experts.shape[2:])[ids]
    return jnp.einsum("rtd,rtkdf,rtk->rtf", tokens, chosen, weights * (ids >= 0))


def test_top_k_layer_and_its_gradients(backend):
    rng = np.random.default_rng(1)
    inputs = [rng.normal(size=s).astype(np.float32) for s in [(3, 5, 4), (3, 5, 2), (3, 2, 4, 3)]]
    ids = rng.choice([-1, 0, 1, 2, 4, 5], (3, 5, 2))
    results = []
    for layer in on_each(moe, make_mesh(3, seed=1)), plain_moe:
        y, pullback = jax.vjp(lambda *xs, layer=layer: layer(*xs, ids), *inputs)
        tangent = jax.jvp(lambda *xs, layer=layer: layer(*xs, ids), inputs, inputs)[1]
        results.append([y, tangent, *pullback(distinct(*y.shape))])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-5)
    unused_expert = np.asarray(results[0][-1])[1, 1]
    assert not unused_expert.any()


def test_top_k_rows_lie_by_expert_source_and_token(backend):
    ids = np.array([[[1, 0], [0, -1], [3, 0]], [[0, 0], [-1, -1], [2, 1]]])

    def program(tokens, ids):
        rows, routing = jaxcoll.dispatch_topk(tokens, ids, "x", num_experts=4, capacity=8)
        weights = jnp.where(ids < 0, jnp.nan, jnp.array([1, 10]))
        return rows, jaxcoll.combine_topk(rows, weights, routing, "x")

    rows, combined = run(program, make_mesh(2), distinct(2, 3), ids)
    assert rows.tolist() == [[1, 2, 3, 4, 4, 1, 6, 0], [6, 3, 0, 0, 0, 0, 0, 0]]
    assert combined.tolist() == [[11, 2, 33], [44, 0, 66]]


def test_gradient_of_dispatch_and_combine(backend):
    def program(x, splits):
        rows, routing = jaxcoll.dispatch(x, splits, "x", capacity=6)
        return jaxcoll.combine(rows * rows * (1 + lax.axis_index("x")), routing, "x")

    mapped = on_each(program, make_mesh(2))
    gradient = jax.grad(lambda x: mapped(x, np.array([[1, 1], [0, 3]])).sum())(distinct(2, 3))
    assert gradient.tolist() == [[2, 8, 0], [16, 20, 24]]


@pytest.mark.parametrize("splits_axis", [0, None])
def test_vmap(backend, splits_axis):
    x = distinct(2, 3, 4, 2)
    splits = np.array([[[1, 3], [2, 1], [0, 0]], [[4, 0], [1, 1], [2, 2]]])
    if splits_axis is None:
        splits = splits[:, [0, 0, 0]]
    batched = jax.vmap(round_trip("x", capacity=6), (0, splits_axis))
    rows = run(batched, make_mesh(2), x, splits[:, 0] if splits_axis is None else splits)[0]
    for i in range(3):
        np.testing.assert_array_equal(rows[:, i], model(x[:, i], splits[:, i], 6)[0])


def test_over_an_axis_of_vmap():
    x, splits = distinct(2, 4, 2), np.array([[1, 3], [2, 1]])
    rows = jax.vmap(round_trip("i", capacity=6), axis_name="i")(x, splits)[0]
    np.testing.assert_array_equal(rows, model(x, splits, 6)[0])


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ([[0, 4], [1, 3]], "capacity=6 is too small: rank 1 needs 7 rows"),
        ([[1, 1], [-1, 2]], "rank 1 has the count -1 in splits"),
        ([[2**31 - 1, 2**31 - 1], [1, 1]], "rank 0 has the count 2147483647"),
        ([[3, 2], [1, 1]], "the splits of rank 0 add up to 5, but x has only 4 rows"),
    ],
)
def test_bad_counts_are_errors_and_the_next_call_works(backend, splits, message):
    mapped = on_each(round_trip("x", capacity=6), make_mesh(2))
    with fails_at_run_time(f"dispatch.*{message}"):
        jax.block_until_ready(mapped(distinct(2, 4), np.array(splits)))
    assert_same_bits(mapped(distinct(2, 4), np.full((2, 2), 2))[-1], distinct(2, 4))


@pytest.mark.parametrize("bad", [4, -2])
def test_an_unknown_expert_is_an_error(backend, bad):
    def program(tokens, ids):
        return jaxcoll.dispatch_topk(tokens, ids, "x", num_experts=4, capacity=8)[0]

    with fails_at_run_time(f"rank 1 has the expert id {bad}, which is out of range for 4 experts"):
        run(program, make_mesh(2), distinct(2, 1, 3), np.array([[[0, 1]], [[2, bad]]]))


def routed(x):
    return jaxcoll.dispatch(x, jnp.array([2, 2]), "x", capacity=4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jaxcoll.dispatch(x, jnp.ones(3, int), "x", capacity=4), ValueError, "divide"),
        (lambda x: jaxcoll.dispatch(x, jnp.ones(2), "x", capacity=4), TypeError, "integer dtype"),
        (lambda x: jaxcoll.dispatch(x, [2, 2], "x", capacity=-1), ValueError, "capacity=-1"),
        (lambda x: jaxcoll.dispatch(x, [2, 2], "x", capacity=2**31), ValueError, "over the limit"),
        (lambda x: jaxcoll.dispatch(x, [2, 2], "x", capacity=4, align=0), ValueError, "align=0"),
        (lambda x: jaxcoll.combine(x[:3], routed(x)[1], "x"), ValueError, "must equal capacity, 4"),
        (lambda x: jaxcoll.combine_topk(x, x, routed(x)[1], "x"), TypeError, "dispatch_topk"),
    ],
)
def test_mistakes_are_found_while_tracing(call, error, message):
    with pytest.raises(error, match=message):
        on_each(call, make_mesh(2)).trace(distinct(2, 4))
