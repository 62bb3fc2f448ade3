"""What the hosts of tests/core/test_two_levels.py run. Each checks its own shards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh
from programs.across_processes import check, spread
from programs.sharded_programs import table_of
from programs.unchanged import place
from support import assert_close, assert_same_bits, distinct, make_mesh, on_each, small_integers

import jaxcoll

ALL_TYPES = [
    *(bool, jnp.int4, jnp.uint4, np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32),
    *(np.int64, np.uint64, jnp.float4_e2m1fn, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bfloat16),
    *(np.float16, np.float32, np.float64, np.complex64, np.complex128),
]


def line(order):
    """Its devices are those of one host after another, of the hosts in turn, or in no order."""
    devices = np.array(jax.devices())
    by_host = devices.reshape(jax.process_count(), -1)
    orders = {"by host": devices, "in turn": by_host.T.ravel(), "irregular": np.roll(devices, 1)}
    return Mesh(orders[order], "x")


def routes_of(compiled):
    return [(op, route) for op, _, _, route, _ in table_of(compiled)]


def run(function, mesh, inputs, expected):
    """Checks the results, and returns the program."""
    inputs = [spread(x, mesh) for x in inputs]
    mapped = on_each(function, mesh)
    for result, wanted in zip(*map(jax.tree.leaves, (mapped(*inputs), expected)), strict=True):
        for shard in result.addressable_shards:
            assert_same_bits(shard.data, wanted[shard.index])
    return mapped.lower(*inputs).compile()


def calls_within_hosts(compiled):
    return sum(op.endswith("within a host") for op, _ in routes_of(compiled))


def collectives(mesh, axis="x", parts=None, **options):
    """`parts` has each group's positions in the mesh, by rank."""
    parts = np.array(parts or [range(mesh.size)])
    size = parts.shape[1]
    x = distinct(mesh.size, 2 * size, 5) * 7 % 101
    weights = distinct(size, 1, 1)

    def function(x):
        gathered, pull_back = jax.vjp(lambda x: jaxcoll.all_gather(x, axis, **options), x)
        return [
            jaxcoll.psum(x[0, :3], axis, **options),
            jaxcoll.pmin(x, axis, **options),
            gathered,
            jaxcoll.all_gather(x, axis, axis=1, tiled=True, **options),
            jaxcoll.psum_scatter(x.T, axis, scatter_dimension=1, tiled=True, **options),
            *pull_back(weights * x),
        ]

    group, rank = np.divmod(np.argsort(parts, axis=None), size)
    seen = x[parts][group]
    total = seen.sum(1)
    expected = [
        total[:, 0, :3],
        seen.min(1),
        seen,
        seen.swapaxes(1, 2).reshape(mesh.size, 2 * size, -1),
        total.reshape(mesh.size, size, 2, 5)[range(mesh.size), rank].swapaxes(1, 2),
        weights[rank] * total,
    ]
    # Two for an all-reduce, and one for each other op.
    assert calls_within_hosts(run(function, mesh, [x], expected)) == 8


def types(dtypes):
    mesh = line("in turn")

    def each(x):
        results = [jaxcoll.all_gather(x, "x"), jaxcoll.psum(x, "x")]
        if x.dtype != bool:
            results.append(jaxcoll.psum_scatter(x[: mesh.size], "x"))
        return results if jnp.iscomplexobj(x) else [*results, jaxcoll.pmax(x, "x")]

    def by_numpy(x):
        wide = x.astype(complex if np.iscomplexobj(x) else float)
        total = wide.sum(0).astype(np.int32 if x.dtype == bool else x.dtype)
        results = [np.stack([y] * mesh.size) for y in (x, total)]
        if x.dtype != bool:
            results.append(total[: mesh.size])
        if not np.iscomplexobj(x):
            results.append(np.stack([wide.max(0).astype(x.dtype)] * mesh.size))
        return results

    # Over 256, bf16 would show a second rounding.
    highs = {bool: 2, jnp.int4: 2, jnp.uint4: 2, jnp.float4_e2m1fn: 2, jnp.bfloat16: 256}
    xs = [small_integers((mesh.size, 33), t, high=highs.get(t, 15)) for t in dtypes]
    compiled = run(lambda *xs: [*map(each, xs)], mesh, xs, [*map(by_numpy, xs)])
    assert calls_within_hosts(compiled) >= 4 * len(dtypes)


def inexact_sums_and_nans():
    mesh = line("by host")
    x = np.random.default_rng(0).normal(size=(mesh.size, 1001)).astype(np.float32)
    x[range(mesh.size), range(mesh.size)] = np.nan
    reduce = on_each(lambda x: [jaxcoll.pmean(x, "x"), jaxcoll.pmax(x, "x")], mesh)
    means, maxima = multihost_utils.process_allgather(reduce(spread(x, mesh)), tiled=True)
    assert_same_bits(means, np.stack([means[0]] * mesh.size))
    assert_close(means[0, mesh.size :], x.mean(0)[mesh.size :], 1e-6)
    np.testing.assert_array_equal(maxima, np.stack([x.max(0)] * mesh.size))


def matmuls():
    mesh = line("irregular")

    def function(a, b, rows):
        bias = np.arange(b.shape[1], dtype=np.float32)
        return [
            jaxcoll.fused_matmul_reduce_scatter(a, b, "x", num_rows=rows),
            jaxcoll.fused_matmul_all_reduce(a, b, "x", bias=bias, partial_dtype=jnp.bfloat16),
            jaxcoll.fused_all_gather_matmul(a, b, "x"),
        ]

    a = small_integers((mesh.size, 2 * mesh.size, 7), np.float32, high=6)
    b = small_integers((mesh.size, 7, 3), np.float32, seed=1, high=6)
    total = (a @ b).sum(0)
    expected = [
        (total * (np.arange(len(total)) < 5)[:, None]).reshape(mesh.size, 2, 3),
        np.stack([total + np.arange(3, dtype=np.float32)] * mesh.size),
        a.reshape(-1, 7) @ b,
    ]
    rows = np.full(mesh.size, 5, np.int32)
    compiled = run(function, mesh, [a, b, rows], expected)
    assert calls_within_hosts(compiled) == 5


def bad_num_rows():
    """Alone in its program, since another collective might have begun on one host only."""
    mesh = line("by host")
    x = spread(distinct(mesh.size, mesh.size, mesh.size), mesh)
    scatter = on_each(
        lambda x, rows: jaxcoll.fused_matmul_reduce_scatter(x, x, "x", num_rows=rows), mesh
    )
    rows = np.full(mesh.size, 2, np.int32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="num_rows is 2 on rank 0 but 3 on rank"):
        scatter(x, spread(np.append(rows[1:], np.int32(3)), mesh)).block_until_ready()
    scatter(x, spread(rows, mesh)).block_until_ready()


def uneven_groups():
    mesh = line("by host")
    x = distinct(mesh.size, 3)
    parts = [range(mesh.size - 1), [mesh.size - 1]]
    expected = np.stack([x[:-1].sum(0)] * (mesh.size - 1) + [x[-1]])
    compiled = run(lambda x: jaxcoll.psum(x, "x", axis_index_groups=parts), mesh, [x], expected)
    assert routes_of(compiled) == [("all-reduce", "XLA")]


def exported():
    mesh = line("by host")
    mapped, x = on_each(lambda x: jaxcoll.psum(x, "x"), mesh), spread(distinct(mesh.size), mesh)
    assert "within a host" in mapped.lower(x).as_text()
    assert "within a host" not in jax.export.export(mapped)(x).mlir_module()


def partly_manual(axis_type, size):
    """The other axis has `size` devices."""
    devices = np.array(jax.devices()).reshape(-1, size)
    mesh = Mesh(devices, ("x", "y"), axis_types=(axis_type,) * 2)
    x = distinct(len(devices), 2 * len(devices), 4) % 7

    def function(x):
        return jaxcoll.psum(x, "x"), jaxcoll.fused_matmul_reduce_scatter(x[0], x[0, :4], "x")

    with jax.set_mesh(mesh):
        specs = {"in_specs": P("x"), "out_specs": (P(), P("x"))}
        given = place(x, mesh, P("x", "y"))
        mapped = jax.jit(jax.shard_map(function, axis_names={"x"}, **specs))
        compiled = mapped.lower(given).compile()
    check(compiled(given), (x.sum(0, keepdims=True), (x @ x[:, :4]).sum(0)))
    return calls_within_hosts(compiled)


def unchanged_programs(order):
    mesh = line(order)

    def function(x):
        state = lax.fori_loop(0, 3, lambda _, y: lax.psum(y, "x") % 64 + x, x)
        return [
            lax.psum((x, x[0, :3]), "x"),  # one instruction, with and without equal shares
            lax.pmin(x > 30, "x"),
            lax.all_gather(x, "x", axis=1),
            lax.psum_scatter(x.T, "x", scatter_dimension=1, tiled=True),
            state,
        ]

    x = state = distinct(mesh.size, 2 * mesh.size, 5) * 7 % 101
    for _ in range(3):
        state = state.sum(0) % 64 + x
    total = x.sum(0)
    alike = total, total[0, :3], (x > 30).min(0), x.swapaxes(0, 1)
    expected = [np.stack([y] * mesh.size) for y in alike]
    expected += [total.reshape(mesh.size, 2, 5).swapaxes(1, 2), state]
    compiled = run(function, mesh, [x], expected)
    split = {op for op, *_, why in table_of(compiled) if why == "the part between the hosts"}
    moves = {"all-gather", "reduce-scatter"} if order != "irregular" else set()
    assert split == {"all-reduce", *moves}


def two_by_two():
    jaxcoll.initialize()
    collectives(line("irregular"))
    types([bool, jnp.int4, jnp.bfloat16, np.complex64])
    inexact_sums_and_nans()
    matmuls()
    bad_num_rows()
    uneven_groups()
    exported()
    jaxcoll.enable()
    for order in "by host", "in turn":
        unchanged_programs(order)
    multihost_utils.sync_global_devices("done")


def sub_groups():
    positions = np.arange(jax.device_count())
    grid = positions.reshape(-1, 2)
    collectives(make_mesh(*grid.shape), "x", grid.T.tolist())
    collectives(make_mesh(*grid.shape, seed=0), ("y", "x"), [grid.T.ravel()])
    # The ranks of one go host by host, and those of the other go round the hosts backwards.
    by_host = positions.reshape(jax.process_count(), -1)
    parts = [by_host[:, ::2].ravel().tolist(), by_host[::-1, 1::2].T.ravel().tolist()]
    collectives(line("by host"), "x", parts, axis_index_groups=parts)


def larger_jobs():
    jax.config.update("jax_enable_x64", True)
    jaxcoll.initialize()
    orders = "by host", "in turn", "irregular"
    for order in orders:
        collectives(line(order))
    types(ALL_TYPES)
    inexact_sums_and_nans()
    matmuls()
    bad_num_rows()
    for axis_type in AxisType.Auto, AxisType.Explicit:
        assert partly_manual(axis_type, 1) == 3
    if jax.local_device_count() == 4:
        sub_groups()
        assert partly_manual(AxisType.Explicit, 2) == 3
        assert partly_manual(AxisType.Auto, 2) == 0
    jaxcoll.enable()
    for order in orders:
        unchanged_programs(order)
    multihost_utils.sync_global_devices("done")
