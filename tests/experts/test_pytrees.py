import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_bits, distinct, make_mesh, on_each, run

import jaxcoll

SPLITS = np.array([[1, 2], [0, 3]])


def there_and_back(x, splits):
    rows, routing = jaxcoll.dispatch(x, splits, "x", capacity=5)
    return rows, jaxcoll.combine(rows, routing, "x")


def at_the_experts(x):
    rows = np.zeros((2, 5, *x.shape[2:]), x.dtype)
    rows[0, 0], rows[1, :2], rows[1, 2:] = x[0, 0], x[0, 1:], x[1]
    return rows


@pytest.mark.parametrize(
    "x",
    [
        (distinct(2, 3, 4), -distinct(2, 3, 4)),
        {
            "every fp8": np.arange(768).astype(np.uint8).view(jnp.float8_e4m3fn).reshape(2, 3, 128),
            "nested": [distinct(2, 3, 2, 3, dtype=jnp.bfloat16), None, distinct(2, 3, dtype="i4")],
            "empty": distinct(2, 3, 0),
            "mask": distinct(2, 3, 5) % 3 == 0,
            "complex": distinct(2, 3, 2) * np.complex64(1 + 2j),
            "int4": (distinct(2, 3, 3) % 7).astype(jnp.int4),
        },
    ],
    ids=["two of one shape", "every kind"],
)
def test_each_leaf_arrives(backend, x):
    rows, back = run(there_and_back, make_mesh(2), x, SPLITS)
    jax.tree.map(assert_same_bits, rows, jax.tree.map(at_the_experts, x))
    jax.tree.map(assert_same_bits, back, x)


@pytest.mark.parametrize(("shape", "block"), [((2, 3), (1, 4)), ((1,), (None, None))])
def test_quantized_tokens_travel_with_their_scales(backend, shape, block):
    def program(x, ids):
        tokens = jaxcoll.Quantized.of(x, block=block)
        rows, routing = jaxcoll.dispatch_topk(tokens, ids, "x", num_experts=2, capacity=12)
        assert (rows.shape, rows.dtype, rows.block) == ((12, 10), tokens.dtype, (1, block[1]))
        back = jaxcoll.combine_topk(rows.dequantize(), jnp.ones(ids.shape), routing, "x")
        return back, tokens.dequantize()

    ids = distinct(2, *shape, 1, dtype=int) % 2
    assert_same_bits(*run(program, make_mesh(2), distinct(2, *shape, 10), ids))


def test_keys_arrive():
    keys = jax.random.split(jax.random.key(0), (2, 3))
    _, back = on_each(there_and_back, make_mesh(2))(keys, SPLITS)
    assert_same_bits(jax.random.key_data(back), jax.random.key_data(keys))


def test_all_leaves_share_one_exchange():
    x = distinct(2, 3, 4, dtype=np.int8), distinct(2, 3)
    text = on_each(there_and_back, make_mesh(2)).lower(x, SPLITS).as_text()
    assert text.count("@jaxcoll_v1_move_rows") == 2


def test_a_list_of_numbers_is_one_array():
    rows, _ = run(lambda splits: there_and_back([7, 8, 9], splits), make_mesh(2), SPLITS)
    assert rows.tolist() == [[7, 0, 0, 0, 0], [8, 9, 7, 8, 9]]


def test_gradients_reach_each_float_leaf(backend):
    def layer(x, gate, counts, ids):
        tokens = {"x": x, "gate": gate, "counts": counts, "constant": 2 * jnp.ones(3)}
        rows, routing = jaxcoll.dispatch_topk(tokens, ids, "x", num_experts=2, capacity=12)
        y = rows["x"] * (rows["gate"] * rows["counts"] * rows["constant"])[:, None]
        return jaxcoll.combine_topk(y, jnp.ones((3, 2)), routing, "x").sum()

    x, gate = distinct(2, 3, 2), distinct(2, 3, dtype=jnp.bfloat16)
    counts, ids = np.array([[1, 2, 1], [2, 1, 1]]), distinct(2, 3, 2, dtype=int) % 2
    mapped = on_each(layer, make_mesh(2))
    for_x, for_gate = jax.jit(jax.grad(lambda *xs: mapped(*xs, counts, ids).sum(), (0, 1)))(x, gate)
    assert for_x.tolist() == np.repeat((4.0 * gate * counts)[..., None], 2, 2).tolist()
    assert for_gate.tolist() == (4 * x.sum(2) * counts).tolist()


def test_without_jit_each_op_is_one_program(caplog):
    def layer(tokens, weights, ids):
        rows, routing = jaxcoll.dispatch_topk(tokens, ids, "x", num_experts=2, capacity=28)
        return jaxcoll.combine_topk(rows, weights, routing, "x")

    def compilations(function):
        mapped = jax.shard_map(function, mesh=make_mesh(2), in_specs=spec, out_specs=spec)
        caplog.clear()
        with jax.log_compiles():
            assert_same_bits(mapped(*inputs), inputs[0])
        return caplog.text.count("Finished XLA compilation")

    spec = jax.P("x")
    inputs = distinct(14, 3), np.full((14, 2), 0.5, "f4"), distinct(14, 2, dtype=np.int32) % 2
    # shard_map compiles programs of its own for its arguments and results.
    of_shard_map = compilations(lambda tokens, *_: tokens)
    assert 0 < compilations(layer) <= of_shard_map + 2


def topk(tokens, ids):
    return jaxcoll.dispatch_topk(tokens, ids.astype(int), "x", num_experts=2, capacity=4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: there_and_back({"a": x, "b": x[:2]}, [1, 1]),
            ValueError,
            r"rows of x\['b'\] is 2 but must equal that of x\['a'\], 3",
        ),
        (lambda x: there_and_back((x, 1.0), [1, 1]), ValueError, r"x\[1\] is a scalar"),
        (lambda x: there_and_back(jaxcoll.Quantized.of(x), [1, 1]), ValueError, "span rows"),
        (lambda x: there_and_back({}, [1, 1]), ValueError, "holds no array"),
        (lambda x: topk(x[None], x[None, :2]), ValueError, "dimension 1 of tokens is 3 but must"),
        (lambda x: topk(x[0], x[None]), ValueError, r"must start with \(1, 3\)"),
        (
            lambda x: jaxcoll.combine_topk({"a": x.T}, x, topk(x, x)[1], "x"),
            TypeError,
            "rows must be one array",
        ),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        on_each(call, make_mesh(2)).trace(distinct(2, 3, 4))
