"""Random jobs, each run with jaxcoll and again with lax, which must agree.

A job is a script that every process derives from the same seed. Besides launches it has all that
may differ between the processes of a correct job, and failures that are followed by a retry. The
run with lax has the launches alone. One set of processes runs many jobs, and keeps its functions
from one to the next.
"""

import concurrent.futures
import functools
import logging
import random
import tempfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import dispatch
from jax.experimental import serialize_executable
from jax.sharding import PartitionSpec as P
from programs.across_processes import spread
from support import make_mesh

import jaxcoll

SLOTS = 4
WIDTH = 4


def total(ops, x, log):
    return ops.psum(x, "x")


def look_alikes(ops, x, log):
    sums = [ops.psum(x * scale, "x") for scale in (1, 10, 100)]
    log(sums[2])
    return jnp.stack(sums)


def loop(ops, x, log):
    def step(_, pair):
        first, second = (ops.psum(y, "x") for y in pair)
        log(second)
        return first % 101 + x, second % 103 + x

    return jnp.stack(lax.fori_loop(0, 3, step, (x, 2 * x)))


def beside_lax(ops, x, log):
    return ops.all_gather(lax.pmax(x, "x") + x, "x")


# From JAX 0.12 on, XLA's own collectives hang if the processes' executables differ in any way.
BODIES = total, total, look_alikes, loop, beside_lax if jax.__version_info__ < (0, 12) else total


class Function(NamedTuple):
    body: object
    can_fail: str | None  # in an "op" or a "callback", after it has sent a message
    constant: int  # XLA removes the addition of a 0
    logs: bool = False


def refuse(x, is_faulty):
    if is_faulty:
        raise ValueError("the injected fault")
    return np.asarray(x)


def pass_on(ops, x, is_faulty, can_fail):
    rank, size = lax.axis_index("x"), lax.axis_size("x")
    if ops is lax:
        return lax.ppermute(x, "x", [(r, (r + 1) % size) for r in range(size)])
    token = jaxcoll.send(jaxcoll.create_token(), x, (rank + 1) % size, "x")
    if can_fail == "callback":
        token = jax.pure_callback(refuse, token, token, is_faulty)
    source = jnp.where(is_faulty & (can_fail == "op"), 99, (rank - 1) % size)
    return jaxcoll.recv(token, x, source, "x")[1]


def per_device(ops, function):
    def log(y):
        if function.logs:
            jax.debug.callback(lambda _: None, y)

    # Whether a rank is faulty. With lax none is, and it is the rank's constant, as data.
    def step(x, flags):
        if function.can_fail:
            x = pass_on(ops, x, flags[0], function.can_fail)
        return function.body(ops, x + (flags[0] if ops is lax else function.constant), log)

    return step


class Process:
    def __init__(self):
        self.me, self.everyone = jax.process_index(), range(jax.process_count())
        self.mesh = make_mesh(jax.device_count())
        self.mapping = {"in_specs": P("x"), "out_specs": P("x"), "check_vma": False}
        self.no_faults = spread(np.zeros(self.mesh.size, bool), self.mesh)
        self.examples = self.data(0), self.no_faults
        self.functions, self.callables, self.stored = {}, {}, {}
        self.threads = concurrent.futures.ThreadPoolExecutor(2)
        self.background = []
        self.with_lax = functools.cache(lambda f: self.jit(lax, f).lower(*self.examples).compile())

    def data(self, salt):
        values = (np.arange(self.mesh.size * WIDTH) * 7 + salt) % 97
        return spread(values.astype(np.float32), self.mesh)

    def jit(self, ops, function, mesh=None):
        mapped = jax.shard_map(per_device(ops, function), mesh=mesh or self.mesh, **self.mapping)
        return jax.jit(mapped)

    def make(self, function, way):
        if way == "jit":
            return self.jit(jaxcoll, function)
        if way == "compiled in a thread":
            return self.threads.submit(self.make, function, "compiled").result()
        can_be_stored = function.can_fail != "callback" and not function.logs
        if way == "exported" and can_be_stored:
            step = per_device(jaxcoll, function)
            program = jaxcoll.export(step, mesh=self.mesh, **self.mapping)(*self.examples)
            return jaxcoll.deserialize(program.serialize(), mesh=self.mesh).call
        lowered = self.jit(jaxcoll, function).lower(*self.examples)
        if way == "loaded" and can_be_stored:
            if function not in self.stored:
                # JAX cannot store what it has from the cache, and an option changes the key.
                fresh = lowered.compile({"xla_cpu_parallel_codegen_split_count": 1})
                self.stored[function] = serialize_executable.serialize(fresh)
            stored = self.stored[function]
            devices = list(self.mesh.devices.flat)
            return serialize_executable.deserialize_and_load(*stored, execution_devices=devices)
        return lowered.compile()

    def draw(self, rng, choices, weights=None):
        """This process's choice. Half of the time all have the same."""
        each = rng.choices(choices, weights, k=len(self.everyone))
        return each[self.me if rng.random() < 0.5 else 0]

    def draw_function(self, rng):
        body, can_fail = rng.choice(BODIES), rng.choice([None, None, "op", "callback"])
        logs = self.draw(rng, [False, False, True]) and body in (look_alikes, loop)
        return Function(body, can_fail, self.draw(rng, [0, 1]), logs)

    def build(self, rng, slots):
        """With two slots, often the same function twice, made in any order."""
        first, ways = self.draw_function(rng), {}
        for slot in slots:
            other = self.draw_function(rng)
            self.functions[slot] = first if rng.random() < 0.6 else other
            ways[slot] = self.draw(
                rng,
                ["jit", "compiled", "compiled in a thread", "loaded", "exported"],
                [8, 4, 2, 3, 1],
            )
        for slot in slots[:: self.draw(rng, [1, -1])]:
            self.callables[slot] = self.make(self.functions[slot], ways[slot])

    def disturb(self, rng):
        kinds = ["nothing", "compile", "compile in the background", "run alone", "clear"]
        kind, function = self.draw(rng, kinds, [10, 3, 3, 3, 1]), self.draw_function(rng)
        if kind == "compile":
            self.make(function, "compiled")
        elif kind == "compile in the background":
            self.background.append(self.threads.submit(self.make, function, "compiled"))
        elif kind == "run alone":
            mesh = jax.sharding.Mesh(np.array(jax.local_devices()), "x")
            alone = self.jit(jaxcoll, function._replace(body=total, logs=False), mesh)
            alone(np.ones(mesh.size, np.float32), np.zeros(mesh.size, bool)).block_until_ready()
        elif kind == "clear":
            self.await_background()
            jax.clear_caches()

    def await_background(self):
        while self.background:
            self.background.pop().result()

    def fail(self, rng, slot):
        faults = np.arange(self.mesh.size) == rng.randrange(self.mesh.size)
        arguments = self.data(rng.randrange(97)), spread(faults, self.mesh)
        try:
            self.callables[slot](*arguments).block_until_ready()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            cause = str(error)
        else:
            raise AssertionError("a launch with a fault succeeded")
        is_op = self.functions[slot].can_fail == "op"
        assert ("peer 99 is out of range" if is_op else "the injected fault") in cause, cause
        dispatch.runtime_tokens.clear()  # or JAX would raise it again at exit

    def run_job(self, seed):
        rng, launches = random.Random(seed), []
        if not self.functions:
            self.build(rng, list(range(SLOTS)))
        for _ in range(rng.randint(6, 14)):
            action = rng.choices(["launch", "fail", "build", "disturb"], [20, 5, 1, 1])[0]
            if action == "build":
                self.build(rng, rng.sample(range(SLOTS), rng.choice([1, 2])))
                continue
            if action == "disturb":
                self.disturb(rng)
                continue
            slot, x = rng.randrange(SLOTS), self.data(rng.randrange(97))
            function, call = self.functions[slot], self.callables[slot]
            way = self.draw(rng, ["queue", "wait", "from a thread"], [3, 2, 1])
            if action == "fail" and function.can_fail:
                for _ in range(rng.choice([1, 1, 3])):
                    self.fail(rng, slot)
            if way == "from a thread":
                result = self.threads.submit(call, x, self.no_faults).result()
            else:
                result = call(x, self.no_faults)
            if way == "wait":
                result.block_until_ready()
            launches.append((function, x, result))
        jax.block_until_ready([result for _, _, result in launches])

        for index, (function, x, result) in enumerate(launches):
            plain = Function(function.body, function.can_fail and "op", 0)
            constants = spread(np.full(self.mesh.size, bool(function.constant)), self.mesh)
            expected = self.with_lax(plain)(x, constants)
            pairs = zip(result.addressable_shards, expected.addressable_shards, strict=True)
            for ours, theirs in pairs:
                is_equal = np.array_equal(ours.data, theirs.data)
                assert is_equal, f"launch {index} of {function}: {ours.data} != {theirs.data}"


def run(first, count):
    jaxcoll.initialize()
    logging.getLogger("jax._src.callback").disabled = True  # it logs each injected fault
    with tempfile.TemporaryDirectory() as cache:
        # JAX writes only from process 0, so the cache is warm there and cold in the others.
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        process = Process()
        for seed in range(int(first), int(first) + int(count)):
            try:
                process.run_job(seed)
            except Exception as error:
                error.add_note(f"in job {seed}, of those from {first}, with {process.functions}")
                raise
            if (done := seed - int(first) + 1) % 10 == 0 and process.me == 0:
                print(f"{done} jobs agree")
        process.await_background()
