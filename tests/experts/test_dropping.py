import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, distinct, make_mesh, on_each, run

import jaxcoll


def places(splits, capacity, align, pad_empty):
    """One row at a time: where each (source, row) lands, and each rank's routing fields."""
    ranks, experts = len(splits), splits.shape[1] // len(splits)
    landed, fields = {}, []
    for rank in range(ranks):
        at, dropped, counts, offsets, sizes = 0, 0, [], [], []
        for expert in range(rank * experts, (rank + 1) * experts):
            first = at
            for source in range(ranks):
                offsets.append(at)
                for row in range(splits[source, expert]):
                    if at < capacity:
                        landed[source, splits[source, :expert].sum() + row] = rank, at
                        at += 1
                    else:
                        dropped += 1
                counts.append(at - offsets[-1])
            while at < capacity and (at % align or (pad_empty and at == first)):
                at += 1
            sizes.append(at - first)
        fields.append((counts, offsets, sizes, dropped))
    return landed, [list(column) for column in zip(*fields, strict=True)]


@pytest.mark.parametrize(("capacity", "align", "pad"), [(5, 1, False), (8, 4, True), (0, 2, False)])
def test_the_first_rows_are_kept(backend, capacity, align, pad):
    def program(x, splits):
        options = {"capacity": capacity, "align": align, "pad_empty": pad}
        rows, routing = jaxcoll.dispatch(x, splits, "x", overflow="drop", **options)
        fields = routing.splits, routing.offsets, routing.group_sizes, routing.dropped
        return rows, jaxcoll.combine(rows, routing, "x"), fields

    mapped, x = on_each(program, make_mesh(3, seed=1)), distinct(3, 9)
    rng = np.random.default_rng(0)
    for _ in range(20):
        odds = rng.dirichlet([0.5] * 9)
        splits = np.stack([rng.multinomial(count, odds) for count in rng.choice([0, 4, 9], 3)])
        landed, wanted_fields = places(splits, capacity, align, pad)
        wanted_rows, wanted_back = np.zeros((3, capacity)), np.zeros_like(x)
        for source, target in landed.items():
            wanted_rows[target] = wanted_back[source] = x[source]
        rows, back, fields = mapped(x, splits)
        assert [field.tolist() for field in fields] == wanted_fields
        assert (rows.tolist(), back.tolist()) == (wanted_rows.tolist(), wanted_back.tolist())


def test_a_dropped_slot_adds_nothing_and_has_no_gradient(backend):
    ids = np.array([[[[1, 0], [0, -1]], [[3, 0], [1, 2]]], [[[0, 1], [-1, -1]], [[2, 1], [0, 3]]]])
    # Rank 0 has room for expert 0's five rows, and for the first of expert 1's four.
    kept = (ids >= 0) & (ids != 1)
    kept[0, 0, 0, 0] = True

    def layer(tokens, weights, ids):
        rows, routing = jaxcoll.dispatch_topk(
            tokens, ids, "x", num_experts=4, capacity=6, overflow="drop"
        )
        return jaxcoll.combine_topk(rows**2 + 1, weights, routing, "x"), routing.dropped

    def plain(tokens, weights):
        return (tokens**2 + 1) * jnp.where(kept, weights, 0).sum(-1, keepdims=True)

    inputs = distinct(2, 2, 2, 3), np.where(kept, distinct(*ids.shape), np.float32(np.nan))
    mapped = on_each(layer, make_mesh(2))
    y, pullback, dropped = jax.vjp(lambda *xs: mapped(*xs, ids), *inputs, has_aux=True)
    wanted, wanted_pullback = jax.vjp(plain, *inputs)
    assert dropped.tolist() == [3, 0]
    for actual, expected in zip((y, *pullback(y)), (wanted, *wanted_pullback(y)), strict=True):
        assert_close(actual, expected, 1e-6)


def test_routing_leaves_a_shard_map_under_one_spec():
    def program(x):
        return jaxcoll.dispatch(x, [3, 0], "x", capacity=4, overflow="drop")[1]

    spec = jax.P("x")
    routing = jax.shard_map(program, mesh=make_mesh(2), in_specs=spec, out_specs=spec)(distinct(6))
    assert (routing.group_sizes.tolist(), routing.dropped) == ([4, 0], 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overflow": "clip"}, "overflow='clip' must be 'error' or 'drop'"),
        ({"overflow": "drop", "align": 4}, "capacity must be a multiple of align"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        run(
            lambda x: jaxcoll.dispatch(x, [2, 2], "x", capacity=6, **options)[0],
            make_mesh(2),
            distinct(2, 4),
        )
