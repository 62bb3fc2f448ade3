import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jaxcoll
from bench import dots, machine, ranks
from bench.llamas import SMOL
from bench.ranks import AXIS
from bench.results import Ratio
from bench.session import Session, speedup
from bench.suites import table
from bench.tables import has_words
from examples.llama import checkpoint
from examples.llama.layers import Plain
from examples.llama.model import Model
from jaxcoll._src.launch import pipeline

# Given any option, a lowered program does not keep its executable. This one is XLA's default.
AFRESH = {"xla_embed_ir_in_executable": False}


@dataclass(frozen=True)
class Program:
    lowered: jax.stages.Lowered
    # Gives a function that runs the compiled program once more, and returns arrays to check.
    runner: Callable[[jax.stages.Compiled], Callable[[], Any]]
    target: float = 0.95
    tolerance: float = 1e-4
    compilations: int = 3

    @classmethod
    def of(cls, function: Callable[..., Any], *arrays: Any, **options: Any) -> "Program":
        lowered = jax.jit(function).lower(*arrays)
        return cls(lowered, lambda compiled: partial(compiled, *arrays), **options)

    def compile(self, session: Session) -> tuple[jax.stages.Compiled, float]:
        seconds = []
        for _ in range(session.pick(self.compilations, quick=1, check=1)):
            jax.clear_caches()
            start = time.perf_counter()
            compiled = self.lowered.compile(AFRESH)
            seconds.append(time.perf_counter() - start)
        return compiled, statistics.median(seconds)

    def checked_calls(self, name: str, ours: Any, theirs: Any) -> dict[str, Callable[[], Any]]:
        calls = {"jaxcoll": self.runner(ours), "XLA": self.runner(theirs)}
        got, wanted = (jax.tree.leaves(call())[0].addressable_data(0) for call in calls.values())
        ranks.check(name, got, wanted, self.tolerance)
        return calls


def _measure(session: Session, makers: Mapping[str, Callable], **options: Any) -> None:
    """All plain forms come first, while jaxcoll has changed nothing in JAX."""
    programs = {name: makers[name](session) for _, name in session.cases({"program": makers})}
    jax.jit(jnp.negative)(np.ones(2))  # the first compilation also loads the compiler
    plain = {name: program.compile(session) for name, program in programs.items()}
    jaxcoll.enable()
    for name, program in programs.items():
        (ours, our_seconds), (theirs, their_seconds) = program.compile(session), plain[name]
        calls = program.checked_calls(name, ours, theirs)
        # Most of these differ by a few percent, which nine rounds cannot show.
        times = session.compare(calls, rounds=session.pick(45, quick=9, check=1), **options)
        compiling = Ratio("compiling vs XLA", their_seconds / our_seconds, 1 / 1.15)
        running = speedup(times, "XLA", program.target)
        session.record_times({"program": name}, times, running, compiling)


def normal(shape: tuple[int, ...], dtype: Any, sharding: Any, scale: float = 1.0) -> jax.Array:
    x = (np.random.default_rng(shape).standard_normal(shape, np.float32) * scale).astype(dtype)
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)


def _on(*spec: Any, devices: int = 2) -> jax.NamedSharding:
    return jax.NamedSharding(ranks.line(devices), P(*spec))


def _scan(session: Session) -> Program:
    def model(x: jax.Array, weights: Any) -> jax.Array:
        return lax.scan(lambda x, w: (x + jnp.tanh(x @ w[0]) @ w[1], None), x, weights)[0]

    shape = session.pick(500, check=4), 32, 32
    weights = [normal(shape, np.float32, _on(*s), 0.02) for s in ((None, None, AXIS), (None, AXIS))]
    return Program.of(model, normal((4, 32), np.float32, _on()), weights, target=2.5)


def _decode(session: Session) -> Program:
    config = session.pick(SMOL, check=checkpoint.Config(layers=1))
    model = Model(checkpoint.random(config), Plain(jnp.bfloat16), devices=2)
    angles = np.linspace(0, 6, config.head_size // 2, dtype=np.float32)[None]
    x, start = model.embedding[[1]].astype(np.float32), 128
    turns = np.stack([np.cos(angles), np.sin(angles)])

    def runner(compiled: jax.stages.Compiled) -> Callable[[], jax.Array]:
        cache = model.empty_cache(192)

        def step() -> jax.Array:
            nonlocal cache
            _, logits, cache = compiled(model.weights, x, cache, start, turns)
            return logits

        return step

    lowered = model.program.lower(model.weights, x, model.empty_cache(192), start, turns, last=1)
    return Program(lowered, runner, target=2, tolerance=0.05, compilations=1)


def _train(session: Session, *, is_tensor_parallel: bool) -> Program:
    from examples.flax.model import Sizes  # Flax may not yet work with the newest JAX
    from examples.flax.training import DOTS, Trainer

    sizes = session.pick(Sizes(width=512, layers=1), check=Sizes(16, 1, 2, 8, 2))
    trainer = Trainer(DOTS["lax"], sizes, steps=100, devices=2)

    def place(path: Any, x: jax.Array) -> jax.NamedSharding:
        """Both forms split every kernel. Tensor parallelism goes by pairs of layers."""
        names = jax.tree_util.keystr(path)
        by_outputs = is_tensor_parallel and not ("out" in names or "down" in names)
        spec = P() if "kernel" not in names else P(None, "batch") if by_outputs else P("batch")
        return jax.NamedSharding(trainer.mesh, spec)

    shardings, whole = jax.tree.map_with_path(place, trainer.state), place((), trainer.batch())
    batch = jax.device_put(trainer.batch(), whole) if is_tensor_parallel else trainer.batch()
    fresh = partial(jax.device_put, jax.device_get(trainer.state), shardings)
    step = jax.jit(trainer.program.__wrapped__, out_shardings=(shardings, whole), donate_argnums=0)

    def runner(compiled: jax.stages.Compiled) -> Callable[[], jax.Array]:
        state, _ = compiled(fresh(), batch)

        def again() -> jax.Array:
            nonlocal state
            state, loss = compiled(state, batch)
            return loss

        again()  # the rate starts at zero, so only the third loss shows the gradients
        return again

    target = 1.3 if machine.uses_amx() else 1
    return Program(step.lower(fresh(), batch), runner, target, 0.01, compilations=1)


def _mlp(session: Session, *, rows: int, dtype: Any, devices: int) -> Program:
    width, on = session.pick(1024, check=32), partial(_on, devices=devices)
    up = normal((width, 2 * width), dtype, on(None, AXIS), width**-0.5)
    down = normal((2 * width, width), dtype, on(AXIS), width**-0.5)
    x, tolerance = normal((rows, width), dtype, on()), 1e-4 if dtype == np.float32 else 0.02
    return Program.of(lambda x, up, down: jnp.tanh(x @ up) @ down, x, up, down, tolerance=tolerance)


def _reshard(session: Session, *, spec: P) -> Program:
    side = session.pick(1024, check=8)
    move = partial(lax.with_sharding_constraint, shardings=_on(*spec))
    return Program.of(move, normal((side, side), np.float32, _on(AXIS)))


_PROGRAMS: dict[str, Callable[[Session], Program]] = {
    "scan over 500 small tensor-parallel f32 layers": _scan,
    "bf16 Llama, decoding a token": _decode,
    "bf16 Flax training step, FSDP": partial(_train, is_tensor_parallel=False),
    "bf16 Flax training step, tensor-parallel": partial(_train, is_tensor_parallel=True),
    "f32 MLP, 8 rows": partial(_mlp, rows=8, dtype=np.float32, devices=2),
    "f32 MLP, 256 rows": partial(_mlp, rows=256, dtype=np.float32, devices=2),
    "bf16 MLP, 8 rows, on one device": partial(_mlp, rows=8, dtype=jnp.bfloat16, devices=1),
    "bf16 MLP, 256 rows, on one device": partial(_mlp, rows=256, dtype=jnp.bfloat16, devices=1),
    "gather of 4 MiB": partial(_reshard, spec=P()),
    "all-to-all of 4 MiB": partial(_reshard, spec=P(None, AXIS)),
}


@table("unchanged")
def _programs(session: Session) -> None:
    """Programs in plain JAX, on two devices unless one is named.

    The Llama has SmolLM2-135M's sizes and random weights. The last ratio is XLA's time to compile
    over the time with the pass. Both forms of the scan are slowed by the benchmark's single malloc
    arena, for which XLA's small dots on the two devices compete.
    """
    fewer = {name: make for name, make in _PROGRAMS.items() if not name.endswith("-parallel")}
    _measure(session, session.pick(_PROGRAMS, quick=fewer, check=_PROGRAMS))


@table("data-parallel", devices=1, pair="processes")
def _data_parallel(session: Session) -> None:
    """The same for a data-parallel training step on two processes, between which XLA uses gloo."""
    batch, width, layers = session.pick((64, 256, 4), check=(4, 8, 2))
    weights = [normal((width, width), np.float32, _on(), width**-0.5) for _ in range(layers)]

    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for w in weights:
            x = jnp.tanh(x @ w)
        return jnp.mean(x * x)

    def step(weights: list[jax.Array], x: jax.Array) -> list[jax.Array]:
        return jax.tree.map(lambda w, g: w - 100 * g, weights, jax.grad(loss)(weights, x))

    program = Program.of(step, weights, normal((batch, width), np.float32, _on(AXIS)), target=1.5)
    _measure(session, {"f32 MLP": lambda _: program}, calls=session.pick(20, check=1))


@table("dots")
def _dots(session: Session) -> None:
    """Those of 240 seeded random dots that the pass takes.

    They have 1 to 64 rows, and K and N from 8 to 50,000, with a weight of at most 32 MiB. The
    weight is on either side, in either layout. Half of them run in a loop, and half on each of two
    devices. A case under its target is timed again, for longer, and that second look counts.
    """
    for dot in itertools.islice(dots.draw(0), session.pick(240, quick=40, check=8)):
        if not has_words(session.table, asdict(dot), session.match):
            continue
        program = Program.of(*dot.problem(), tolerance=1e-4 if dot.dtype == "float32" else 0.02)
        jaxcoll.enable()
        ours = program.lowered.compile(AFRESH)
        jaxcoll.disable()
        if "  jaxcoll  " in jaxcoll.explain(ours):
            calls = program.checked_calls(str(dot), ours, program.lowered.compile(AFRESH))
            times = session.compare(calls, rounds=session.pick(5, check=1))
            if speedup(times, "XLA", 0.9).misses:
                times = session.compare(calls, rounds=session.pick(27, check=1))
            session.record_times(asdict(dot), times, speedup(times, "XLA", 0.9))


def _deep_step(layers: int) -> jax.stages.Lowered:
    def loss(weights: Any, x: jax.Array) -> jax.Array:
        for up, down in weights:
            x += jnp.tanh(x @ up) @ down
        return x.astype(np.float32).sum()

    def step(weights: Any, x: jax.Array) -> Any:
        return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights, x))

    def like(shape: tuple[int, int], *spec: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=_on(*spec))

    weights = [(like((256, 512), None, AXIS), like((512, 256), AXIS))] * layers
    return jax.jit(step, donate_argnums=0).lower(weights, like((4, 256)))


@table("compiling")
def _compiling(session: Session) -> None:
    """Compiling a bf16 training step with many tensor-parallel layers and donated weights.

    The pass takes every collective, and four dots in each layer.
    """
    seconds: dict[str, float] = {}

    def timed(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        seconds[name] = time.perf_counter() - start
        return result

    depths = session.pick([30, 100, 300], quick=[30], check=[2])
    for case, layers in session.cases({"layers": depths}):
        lowered = _deep_step(layers)
        for name, switch in ("XLA", jaxcoll.disable), ("with enable()", jaxcoll.enable):
            switch()
            with mock.patch.object(pipeline, "run", partial(timed, "the pass", pipeline.run)):
                timed(name, lowered.compile, AFRESH)
        share = seconds["XLA"] / seconds["the pass"]
        ratio = Ratio("XLA's time over the pass's", share, 3 if layers == 300 else None)
        session.record(case, seconds, ratio)
