"""Random programs that know nothing of jaxcoll, and their comparison with and without the pass.

All values are integers whose sums f32 holds exactly. So the order of a sum changes nothing, and the
results must be equal, which also shows a rounding that was added or lost.
"""

import contextlib
import math
import random
import re
import warnings
from collections import Counter
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.experimental import io_callback
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxcoll
from jaxcoll._src.launch import folding
from jaxcoll._src.rewrite import gains

DEVICES = 8
SIDE = 24  # divides by every group size
LAYERS = 3
# Not (2, 3), on which the partitioner of jaxlib 0.12 may abort.
MESHES = [(1,), *[(2,)] * 6, (3,), (3,), (4,), (2, 2), (2, 2), (2, 2), (4, 2), (2, 2, 2)]
FLOATS = [jnp.float32, jnp.float32, jnp.bfloat16, jnp.bfloat16, jnp.bfloat16]
COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
EXTRAS = re.compile("the copies|at once")
TRANSPOSED_BF16_DOT = re.compile(r"= bf16\S* dot\(.*lhs_contracting_dims=\{0\}")


class RandomProgram:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        sizes = rng.choice(MESHES)
        devices = np.array(rng.sample(jax.devices()[:DEVICES], math.prod(sizes))).reshape(sizes)
        self.is_explicit = rng.random() < 0.35
        kind = AxisType.Explicit if self.is_explicit else AxisType.Auto
        self.mesh = Mesh(devices, ("x", "y", "z")[: len(sizes)], axis_types=(kind,) * len(sizes))
        self.has_gradient = rng.random() < 0.35
        others = [] if self.has_gradient else [jnp.float16, jnp.int32, jnp.int8, jnp.complex64]
        self.dtype = rng.choice(FLOATS * 2 + others)
        self.is_float = jnp.issubdtype(self.dtype, jnp.floating)
        self.is_ordered = self.dtype != jnp.complex64
        self.weight_dtype = self.dtype
        if self.is_float and not self.has_gradient and rng.random() < 0.3:
            self.weight_dtype = rng.choice([jnp.bfloat16, jnp.int8, jnp.float8_e4m3fn])
        self.rows = rng.choice([SIDE, SIDE, SIDE, 1])
        self.specs = self.spec(), self.spec(SIDE), P(None, *self.spec(SIDE))
        self.body = self.steps(rng.choice([1, 1, 2]), depth=0)
        self.donated = tuple(index for index in range(3) if rng.random() < 0.5)
        self.seed = seed
        self.logs = rng.random() < 0.2 and not self.is_explicit
        self.offloads = rng.random() < 0.2 and not self.logs  # JAX cannot lower both
        if self.offloads:  # JAX itself fails at random if such a result takes a donated buffer
            self.donated = ()

    def spec(self, rows=None):
        dims = [[], [], []]  # the last is for the axes that are not used
        for axis in self.rng.sample(self.mesh.axis_names, len(self.mesh.axis_names)):
            dims[self.rng.choice([0, 0, 1, 1, 2] if (rows or self.rows) > 1 else [1, 2])] += [axis]
        return P(*(tuple(axes) or None for axes in dims[:2]))

    def put(self, x, spec):
        place = jax.sharding.reshard if self.is_explicit else lax.with_sharding_constraint
        return place(x, NamedSharding(self.mesh, spec))

    def arguments(self):
        rng = np.random.default_rng(self.seed)
        shapes = (self.rows, SIDE), (SIDE, SIDE), (LAYERS, SIDE, SIDE)
        dtypes = self.dtype, self.weight_dtype, self.weight_dtype
        return [
            jax.device_put(
                rng.integers(-high, high + 1, shape).astype(dtype), NamedSharding(self.mesh, spec)
            )
            for shape, dtype, spec, high in zip(shapes, dtypes, self.specs, (99, 1, 1), strict=True)
        ]

    def function(self):
        def forward(x, w, stack):
            x, w, stack = self.body(x, w, stack)
            return x, self.put(w, self.specs[1]), self.put(stack, self.specs[2])

        def train(*inputs):
            y, pull_back = jax.vjp(lambda *inputs: forward(*inputs)[0], *inputs)
            gradients = pull_back(lax.stop_gradient(jnp.sign(y)))
            return y, *(x - g for x, g in zip(inputs, gradients, strict=True))

        def step(*inputs):
            y, *others = (train if self.has_gradient else forward)(*inputs)
            if self.logs:
                io_callback(lambda _: None, None, y, ordered=True)
            return self.put(y, self.specs[0]) if self.offloads else y, others

        host = NamedSharding(self.mesh, self.specs[0], memory_kind="pinned_host")
        shardings = {"out_shardings": (host, None)} if self.offloads else {}
        return jax.jit(step, donate_argnums=self.donated, **shardings)

    def steps(self, count, depth):
        """Each step maps (x, w, stack) to their like."""
        kinds = [self.dot] * 4 + [self.reshard, self.reduce, self.manual, self.manual]
        kinds += [self.manual_dot, self.update, self.transposes, self.halos] * (self.rows > 1)
        kinds += [self.sums] + [self.shift] * (not self.is_explicit)
        kinds += [self.scan, self.scan, self.repeat, self.branch] * (depth < 2 - self.has_gradient)
        chosen = [self.rng.choice(kinds)(depth) for _ in range(count)]

        def run(*state):
            for step in chosen:
                state = step(*state)
            return state

        return run

    def bounded(self, x):
        """Keeps sums exact, with values that bf16 still has to round."""
        if self.dtype == jnp.complex64:
            return lax.complex(x.real % 300, x.imag % 300)
        if not self.is_float:
            return x
        return jnp.where(abs(x) < 700, x, 1)

    def dot(self, depth):
        form = self.rng.choice(["mk,kn->mn", "mk,nk->mn", "mk,kn->nm", "km,kn->mn", "mk,nk->nm"])
        form = form if self.rows > 1 else self.rng.choice(["mk,kn->mn", "mk,nk->mn"])
        spec, layer = self.spec(), self.rng.choice([None, None, None, 0, 2])
        is_residual, is_wide = self.rng.random() < 0.4, self.is_float and self.rng.random() < 0.2

        def step(x, w, stack):
            weight = (w if layer is None else stack[layer]).astype(x.dtype)
            y = jnp.einsum(
                form,
                x,
                weight,
                preferred_element_type=jnp.float32 if is_wide else None,
                out_sharding=NamedSharding(self.mesh, spec) if self.is_explicit else None,
            )
            y = self.put(y, spec) + self.put(x, spec) if is_residual else self.put(y, spec)
            return self.bounded(y).astype(x.dtype), w, stack

        return step

    def reshard(self, depth):
        spec, is_transposed = self.spec(), self.rows > 1 and self.rng.random() < 0.3
        return lambda x, *rest: (self.put(x.T if is_transposed else x, spec), *rest)

    def reduce(self, depth):
        extremes = [jnp.max, jnp.min] * (self.is_ordered and not self.has_gradient)
        fold, axis = self.rng.choice([jnp.sum, *extremes]), self.rng.choice([0, 1, None])
        has_test = self.is_ordered and self.rng.random() < 0.3

        def step(x, *rest):
            total = fold(x, axis, keepdims=True).astype(x.dtype)
            if has_test:
                total += (x > 90).any(axis, keepdims=True).astype(x.dtype)
            return self.bounded(x + total), *rest

        return step

    def shift(self, depth):
        by, axis = self.rng.randrange(1, SIDE), self.rng.randrange(2)
        move = self.rng.choice([lambda x: jnp.roll(x, by, axis), lambda x: jnp.flip(x, axis)])
        return lambda x, *rest: (move(x), *rest)

    def update(self, depth):
        """Overwrites a weight, in place if it is donated or in a loop, and uses the old one."""
        dot, whole = self.dot(depth), self.rng.random() < 0.5

        def step(x, w, stack):
            new = self.put(jnp.sign(lax.stop_gradient(x).real).astype(w.dtype), self.specs[1])
            stacked = self.put(new[None], self.specs[2])
            changed = lax.dynamic_update_slice(self.put(stack, self.specs[2]), stacked, (2, 0, 0))
            return dot(x, w, stack)[0], new if whole else -w, changed

        return step

    def axes(self):
        names = self.mesh.axis_names
        axes = tuple(self.rng.sample(names, self.rng.randint(1, len(names))))
        return axes, math.prod(self.mesh.shape[axis] for axis in axes)

    def mapped(self, function, in_specs, out_spec):
        def run(*arrays):
            return jax.shard_map(
                function, mesh=self.mesh, in_specs=in_specs, out_specs=out_spec, check_vma=False
            )(*map(self.put, arrays, in_specs))

        return run

    def manual(self, depth):
        rng, (axes, size) = self.rng, self.axes()
        order = rng.sample(range(size), size)
        pairs = list(zip(range(size), order, strict=True))[: rng.randint(max(size - 1, 1), size)]
        halves = [order[: size // 2], order[size // 2 :]]
        even = {"axis_index_groups": halves} if size % 2 == 0 and rng.random() < 0.4 else {}
        count, dim = size // (1 + bool(even)), int(self.rows == 1) or rng.randrange(2)
        ops = [
            lambda x: lax.psum(x, axes, **even),
            lambda x: lax.ppermute(x, tuple(sorted(axes)), pairs),
            lambda x: lax.all_gather(x, axes, axis=dim, **even).sum(dim, x.dtype),
        ]
        if self.is_ordered:  # jaxlib 0.11 aborts when it merges two complex reductions
            ops += [lambda x: jnp.subtract(*lax.psum((x, jnp.flip(x, 1)), axes, **even))]
        if self.is_ordered and not self.has_gradient:
            ops += [lambda x: lax.pmax(x, axes, **even) - lax.pmin(x, axes)]
        if self.rows > 1:
            ops += [
                lambda x: lax.all_to_all(x, axes, 0, 1, tiled=True, **even).reshape(x.shape),
                lambda x: jnp.tile(lax.psum_scatter(x, axes, tiled=True, **even), (count, 1)),
                lambda x: (
                    jnp.tile(
                        lax.psum_scatter(x.T, axes, scatter_dimension=1, tiled=True, **even),
                        (1, count),
                    ).T
                ),
            ]
        return self.on_each(rng.choice(ops))

    def on_each(self, op):
        spec = P(None, self.mesh.axis_names)
        run = self.mapped(op, (spec,), spec)
        return lambda x, *rest: (self.bounded(run(x)), *rest)

    def shuffle(self):
        """Keeps the size."""
        order, first = self.rng.sample(range(4), 4), self.rng.choice([1, 2, 3])
        return lambda x: x.reshape(first, 2, -1, 4).transpose(order)

    def transposes(self, depth):
        rng, (axes, size) = self.rng, self.axes()
        before, after, split, concat = self.shuffle(), self.shuffle(), *rng.choices([0, 1], k=2)
        ring = [(rank, (rank + 1) % size) for rank in range(size)]
        move = rng.choice(
            [
                lambda x: lax.all_to_all(x, axes, split, concat, tiled=True),
                lambda x: lax.all_to_all(x, axes, split, concat, tiled=True),
                lambda x: lax.all_gather(
                    x[::size] if split == 0 else x[:, ::size], axes, axis=concat
                ),
                lambda x: lax.ppermute(x, tuple(sorted(axes)), ring),
            ]
        )
        shape = (-1, size) if split else (size, -1)
        return self.on_each(lambda x: after(move(before(x).reshape(shape))).reshape(x.shape))

    def halos(self, depth):
        """What is sent may be overwritten, and the old array may be read again."""
        rng, (axes, size) = self.rng, self.axes()
        ring = [(rank, (rank + 1) % size) for rank in range(size)][
            : rng.randint(max(size - 1, 1), size)
        ]
        dim, is_eager, reads_old = rng.randrange(2), rng.random() < 0.3, rng.random() < 0.2
        places = [(rng.randrange(3), rng.randrange(3)) for _ in range(rng.randint(1, 3))]

        def exchange(x):
            y, width = x, x.shape[dim] // 3
            for source, target in places:
                part = lax.slice_in_dim(
                    y if is_eager else x, source * width, (source + 1) * width, axis=dim
                )
                part = lax.ppermute(part, tuple(sorted(axes)), ring)
                y = lax.dynamic_update_slice_in_dim(y, part, target * width, dim)
            return y - x if reads_old else y

        return self.on_each(exchange)

    def sums(self, depth):
        """Some need an earlier one, and the array that they read changes meanwhile."""
        rng, (axes, _) = self.rng, self.axes()
        ops = [lax.psum] + [lax.pmax] * (self.is_ordered and not self.has_gradient)
        count = rng.randint(2, 4) if self.is_ordered else 1  # see `manual`
        chosen = [(rng.choice(ops), rng.randrange(3), rng.random() < 0.3) for _ in range(count)]

        def reduce(x):
            y = x
            for index, (op, column, is_chained) in enumerate(chosen):
                total = op((y if is_chained else x)[:, column : column + 1] + index, axes)
                y = lax.dynamic_update_slice_in_dim(y, self.bounded(total), index % 3, 1)
            return y

        return self.on_each(reduce)

    def manual_dot(self, depth):
        (axes, _), dim = self.axes(), self.rng.randrange(2)
        spec = P(axes, None) if dim == 0 else P(None, axes)

        def scatter(x, w):
            return lax.psum_scatter(x @ w, axes, scatter_dimension=dim, tiled=True)

        def gather(x, w):
            return lax.all_gather(x, axes, axis=dim, tiled=True) @ w

        run = self.rng.choice(
            [
                self.mapped(scatter, (P(None, axes), P(axes, None)), spec),
                self.mapped(gather, (spec, P(None, axes)), P(None, axes)),
            ]
        )
        return lambda x, w, stack: (self.bounded(run(x, w.astype(x.dtype))), w, stack)

    def closed(self, depth):
        """Steps whose results are sharded like the program's arguments."""
        body = self.steps(1 + (not depth and self.rng.random() < 0.3), depth + 1)
        return lambda *state: self.settled(body(*state))

    def settled(self, state):
        return tuple(map(self.put, state, self.specs))

    def scan(self, depth):
        body, reverse = self.closed(depth), self.rng.random() < 0.3

        def step(*state):
            x, w, stack = self.settled(state)
            x, _ = lax.scan(lambda x, w: (body(x, w, stack)[0], None), x, stack, reverse=reverse)
            return x, w, stack

        return step

    def repeat(self, depth):
        body = self.closed(depth)
        return lambda *state: lax.fori_loop(0, 2, lambda _, s: body(*s), self.settled(state))

    def branch(self, depth):
        first, second = self.closed(depth), self.closed(depth)
        return lambda *state: lax.cond(
            jnp.sum(state[0].real > 0) % 2 == 0, first, second, *self.settled(state)
        )


def _lowered(program):
    with jax.set_mesh(program.mesh), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return program.function().lower(*program.arguments())


def _outcome(program, lowered):
    # Given any option, a lowered program does not keep its executable. This one is XLA's default.
    compiled = lowered.compile({"xla_embed_ir_in_executable": False})
    results = jax.tree.leaves(compiled(*program.arguments()))
    assert results[0].sharding.memory_kind == ("pinned_host" if program.offloads else "device")
    return compiled, [np.asarray(shard.data) for y in results for shard in y.addressable_shards]


def _cases(seeds):
    """Each program with XLA's own results. A rare one that XLA cannot compile or run gives way."""
    for seed in seeds:
        lowered = _lowered(program := RandomProgram(seed))
        try:
            compiled, results = _outcome(program, lowered)
            yield program, lowered, compiled.as_text(), results
        except jax.errors.JaxRuntimeError as error:
            if not re.search("Inconsistent conditional sharding|Memory kind mismatch", str(error)):
                raise
            yield from _cases([seed + 1_000_000])


def _has_inexact_dot(text):
    """jaxlib 0.11 does not give these their exact sums. Ours would, so they must stay XLA's."""
    return jax.__version__.startswith("0.11.") and TRANSPOSED_BF16_DOT.search(text)


def compare(seeds):
    """Returns how often each op took each route."""
    cases = list(_cases(seeds))
    routes = Counter()
    jaxcoll.enable()
    try:
        for program, lowered, plain, wanted in cases:
            # These dots are too small to gain, so most programs overrule that judgement.
            is_judged = program.seed % 4 == 0 or _has_inexact_dot(plain)
            rules = {"judge": lambda problem: "the test says so", "require_size": lambda n, k: None}
            judging = contextlib.nullcontext() if is_judged else mock.patch.multiple(gains, **rules)
            small = mock.patch.multiple(folding, LEAST_PIECE_BYTES=0, LEAST_ROW_BYTES=0)
            with judging, small:
                compiled, results = _outcome(program, lowered)
            for ours, theirs in zip(results, wanted, strict=True):
                np.testing.assert_array_equal(ours, theirs, f"seed {program.seed}", strict=True)
            assert COLLECTIVE.findall(compiled.as_text()) == [], f"seed {program.seed}"
            for op, _, _, route, why in table_of(compiled):
                routes.update([(op, route), *((extra, route) for extra in EXTRAS.findall(why))])
    finally:
        jaxcoll.disable()
    return routes


def table_of(compiled):
    """The rows of jaxcoll.explain."""
    return [re.split(r"\s\s+", line) for line in jaxcoll.explain(compiled).splitlines()[1:]]
