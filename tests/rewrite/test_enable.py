"""enable, disable and explain, and what becomes of collectives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jobs import run_program
from programs.sharded_programs import table_of
from support import assert_same_bits, distinct, make_mesh, on_each, small_integers

import jaxcoll
from jaxcoll import _native
from jaxcoll._src.core import jax_private
from jaxcoll._src.hlo import graph


def compile_on(mesh, function, *arguments):
    return on_each(function, mesh, check_vma=False).lower(*arguments).compile()


def routes(compiled):
    return [(op, operands, route) for op, operands, _, route, _ in table_of(compiled)]


def test_functions_follow_the_switch_and_compiled_programs_stay():
    x = jax.device_put(distinct(2, 3), jax.NamedSharding(make_mesh(2), P("x")))
    total = jax.jit(lambda x: x.sum(0))
    before = total.lower(x).compile()
    jaxcoll.enable()
    jaxcoll.enable()
    try:
        during = total.lower(x).compile()
    finally:
        jaxcoll.disable()
    after = total.lower(x).compile()
    assert [table_of(program)[0][3:] for program in (before, during, after)] == [
        ["XLA", "the program was compiled without jaxcoll.enable()"],
        ["jaxcoll", "the group shares memory"],
        ["XLA", "the program was compiled without jaxcoll.enable()"],
    ]
    for program in before, during, after:
        assert program(x).tolist() == [5, 7, 9]


def test_explain_shows_the_scope_and_the_programs_own_calls():
    @jax.named_scope("my  layer")
    def both(x):
        return jaxcoll.pmax(x, "x"), lax.psum(x, "x")

    rows = sorted(table_of(compile_on(make_mesh(2), both, distinct(2, 3))))
    assert [
        (op, operands, "my layer/" in scope, route) for op, operands, scope, route, _ in rows
    ] == [
        ("all-reduce", "f32[3]", True, "XLA"),
        ("pmax", "f32[3]", True, "jaxcoll"),
    ]
    assert rows[1][4] == "the program calls it"


def test_explain_has_words_for_other_programs(monkeypatch):
    compiled = jax.jit(jnp.negative).lower(1.0).compile()
    assert "has no collective and no dot" in jaxcoll.explain(compiled)
    with pytest.raises(TypeError, match=r"got Lowered.*\.compile\(\)"):
        jaxcoll.explain(jax.jit(jnp.negative).lower(1.0))
    module, _ = jax_private.module_of(compiled.runtime_executable())
    monkeypatch.setattr(jax_private, "module_of", lambda _: (module, "gpu"))
    assert "does nothing on GPUs" in jaxcoll.explain(compiled)


@pytest.mark.parametrize("name", ["flax.nnx", "equinox"])
def test_explain_takes_what_other_libraries_compile(name, enabled):
    # A library may not import yet on the newest JAX.
    library = pytest.importorskip(name, exc_type=ImportError)
    jit = library.filter_jit if name == "equinox" else library.jit
    x, w = jnp.ones((2, 256)), jnp.ones((256, 256), jnp.int8)
    assert routes(jit(lambda x, w: x @ w).lower(x, w).compile()) == [
        ("dot", "f32[2,256] s8[256,256]", "jaxcoll")
    ]


def test_the_backend_setting_turns_it_off(enabled, monkeypatch):
    monkeypatch.setenv("JAXCOLL_BACKEND", "lax")
    compiled = compile_on(make_mesh(2), lambda x: lax.psum(x, "x"), distinct(2, 3))
    assert table_of(compiled)[0][3:] == ["XLA", "JAXCOLL_BACKEND=lax"]


def test_what_is_not_understood_stays(enabled):
    x = jax.device_put(distinct(2, 3), jax.NamedSharding(make_mesh(2), P("x")))
    compiled = jax.jit(lambda x: (x.prod(0), x.max(0))).lower(x).compile()
    assert sorted(row[3:] for row in table_of(compiled)) == [
        ["XLA", "it is not a sum, a maximum or a minimum"],
        ["jaxcoll", "the group shares memory"],
    ]
    assert [y.tolist() for y in compiled(x)] == [[4, 10, 18], [4, 5, 6]]


@pytest.mark.parametrize(
    ("path", "mib", "route"),
    [("amx", 1, "jaxcoll"), ("amx", 4, "XLA"), ("amx", 16, "jaxcoll"), ("avx2", 4, "jaxcoll")],
)
def test_a_gather_stays_where_xla_is_as_fast(path, mib, route, enabled, monkeypatch):
    monkeypatch.setattr(_native, "vector_paths", lambda: [path])
    x = jax.ShapeDtypeStruct((2, mib << 17), np.float32)
    assert routes(compile_on(make_mesh(2), lambda x: lax.all_gather(x, "x"), x))[0][2] == route


def test_a_failure_leaves_the_program_unchanged_with_one_warning(enabled, monkeypatch):
    save = graph.Program.save

    def fail_at_the_end(program):
        save(program)
        raise KeyError("something new")

    monkeypatch.setattr(graph.Program, "save", fail_at_the_end)
    x = distinct(2, 4)
    with pytest.warns(RuntimeWarning, match="compiled unchanged.*something new") as caught:
        compiled = compile_on(make_mesh(2), lambda x: lax.pmin(lax.psum(x, "x") * x, "x"), x)
    assert len(caught) == 1
    assert "jaxcoll" not in [route for _, _, route in routes(compiled)]
    np.testing.assert_array_equal(np.asarray(compiled(x))[1], x.sum(0) * x[0])


@pytest.mark.parametrize(
    "collective",
    [
        lambda x: lax.psum(x, "x"),
        lambda x: lax.pmax(x, "x"),
        lambda x: lax.psum_scatter(x, "x", scatter_dimension=1, tiled=True),
        lambda x: lax.all_gather(x, "x", axis=1),
        lambda x: lax.all_to_all(x, "x", 0, 1, tiled=True),
        lambda x: lax.ppermute(x, "x", [(0, 2), (2, 1)]),
    ],
)
def test_bf16_travels_as_bf16(collective):
    x = small_integers((3, 6, 9), jnp.bfloat16, high=256)
    expected = compile_on(make_mesh(3), collective, x)(x)
    jaxcoll.enable()
    try:
        compiled = compile_on(make_mesh(3), collective, x)
    finally:
        jaxcoll.disable()
    ((_, operands, route),) = routes(compiled)
    assert (operands[:4], route) == ("bf16", "jaxcoll")
    assert_same_bits(compiled(x), expected)


def test_a_sum_that_is_wanted_in_f32_is_not_rounded(enabled):
    x = np.array([[256], [1]], jnp.bfloat16)
    compiled = compile_on(make_mesh(2), lambda x: lax.psum(x.astype(jnp.float32), "x"), x)
    assert routes(compiled) == [("all-reduce", "f32[1]", "jaxcoll")]
    assert compiled(x).tolist() == [[257], [257]]


def test_uneven_groups_and_unlike_permutations(enabled):
    def both(x):
        total = lax.psum(x, "x", axis_index_groups=[[3], [2, 0, 1]])
        return total, lax.ppermute(x, "x", [(0, 1), (1, 0), (3, 2)])

    compiled = compile_on(make_mesh(4, seed=1), both, distinct(4))
    assert [route for _, _, route in routes(compiled)] == ["jaxcoll"] * 2
    assert [y.tolist() for y in compiled(distinct(4))] == [[6, 6, 6, 4], [2, 1, 4, 0]]


def test_the_persistent_cache_keeps_both_forms_apart(tmp_path):
    for steps in "plain:miss,enabled:miss,disabled:hit", "plain:hit,enabled:hit,disabled:hit":
        run_program("unchanged", "use_cache", tmp_path, steps, devices=2)


@pytest.mark.parametrize(("devices", "hosts"), [(1, 1), (2, 2)])
def test_two_processes(devices, hosts):
    run_program("unchanged", "across_processes", hosts, processes=2, devices=devices, hosts=hosts)
