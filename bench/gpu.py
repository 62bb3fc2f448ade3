"""The GPU rows of the benchmark: `python -m bench.gpu [gemm] [collectives]`.

One process uses all visible GPUs. Each result is checked against its peer's before it is timed.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

import jaxcoll
from jaxcoll._src.timing import format_seconds

Contenders = Mapping[str, Callable[[], Any]]
Row = tuple[str, Contenders, int]  # the case, who runs it, and the ops in one call

_SHAPES = [(8192, 8192, 8192), (2048, 2048, 2048), (512, 7168, 4096), (16, 7168, 4096)]
_SIZES = [1 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
_TURNS = 20


def _on_each(function: Callable[..., Any], mesh: Mesh, *arrays: np.ndarray) -> Callable[[], Any]:
    """Gives every device its share of each array's rows."""
    spec = jax.P("x")
    placed = jax.device_put(arrays, jax.NamedSharding(mesh, spec))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return partial(jax.jit(mapped), *placed)


def _integers(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    values = np.arange(-2, 3).astype(dtype)
    return values[np.random.default_rng(shape).integers(0, len(values), shape, np.int8)]


def _loop(op: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """One element of each result goes into the next input, so that no turn can be dropped."""

    def turn(_: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        y = op(carry[0])
        return carry[0].at[0].set(y[-1] % 3), y

    return lax.fori_loop(1, _TURNS, turn, (x, op(x)))[1]


def _collective_rows(mesh: Mesh, sizes: list[int]) -> Iterator[Row]:
    calls: dict[str, dict[str, Any]] = {
        "all_gather": {"tiled": True},
        "psum_scatter": {"tiled": True},
        "psum": {},
        "all_to_all": {"split_axis": 0, "concat_axis": 0, "tiled": True},
    }
    for name, options in calls.items():
        for size in sizes:
            x = _integers((size // 4 // mesh.size * mesh.size**2,), np.float32)
            ops = {
                who: partial(getattr(module, name), axis_name="x", **options)
                for who, module in (("jaxcoll", jaxcoll), ("lax", lax))
            }
            runs = {who: _on_each(partial(_loop, op), mesh, x) for who, op in ops.items()}
            yield f"{name} {size >> 10} KiB", runs, _TURNS


def _fused(a: jax.Array, b: jax.Array, scale: jax.Array) -> jax.Array:
    return jaxcoll.fused_scaled_matmul_reduce_scatter(
        a, b, scale[0], scale[0], "x", transpose_b=True
    )


def _plain(a: jax.Array, b: jax.Array, scale: jax.Array) -> jax.Array:
    """The form that XLA turns into a scaled fp8 GEMM."""
    left, right = (x.astype(jnp.float32) * scale[0] for x in (a, b))
    y = lax.dot_general(left, right, (((1,), (1,)), ((), ())))
    return lax.psum_scatter(y, "x", tiled=True).astype(jnp.bfloat16)


def _with_torch(a: np.ndarray, b: np.ndarray, scale: float) -> Contenders:
    try:
        import torch  # type: ignore[import-not-found, unused-ignore]
    except ImportError:
        return {}
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9):
        return {}
    left, right = (
        torch.from_numpy(x.view(np.uint8)).cuda().view(torch.float8_e4m3fn) for x in (a, b)
    )
    factor = torch.tensor(scale, device="cuda")

    def multiply() -> Any:
        y = torch._scaled_mm(left, right.T, factor, factor, out_dtype=torch.bfloat16)
        torch.cuda.synchronize()
        return y

    return {"torch": multiply}


def _matmul_rows(mesh: Mesh, shapes: list[tuple[int, int, int]]) -> Iterator[Row]:
    for m, k, n in shapes:
        m = -(-m // mesh.size) * mesh.size
        a, b = (_integers((mesh.size * rows, k), jnp.float8_e4m3fn) for rows in (m, n))
        scale = np.full(mesh.size, 0.5, np.float32)
        runs = {
            "jaxcoll": _on_each(_fused, mesh, a, b, scale),
            "lax": _on_each(_plain, mesh, a, b, scale),
            **(_with_torch(a, b, 0.5) if mesh.size == 1 else {}),
        }
        yield f"fp8 {m}x{k}x{n}, W={mesh.size}", runs, 1


def _measure(case: str, runs: Contenders, ops: int) -> None:
    wanted = np.asarray(runs["lax"](), np.float32)
    for who, run in runs.items():
        result = run()
        actual = np.asarray(result.float().cpu() if who == "torch" else result, np.float32)
        if not np.abs(actual - wanted).max() <= np.abs(wanted).max() / 128:
            sys.exit(f"{case}: {who} and lax disagree")
    times = jaxcoll.compare(runs)
    cells = "  ".join(f"{who} {format_seconds(t.median / ops):>8}" for who, t in times.items())
    print(f"{case:<28} {cells}  {times.speedup('jaxcoll', over='lax'):.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("rows", nargs="*", help="gemm (on one GPU), collectives; default: both")
    parser.add_argument("--check", action="store_true", help="tiny cases, on any platform")
    arguments = parser.parse_args()
    wanted = arguments.rows or ["gemm", "collectives"]
    if unknown := set(wanted) - {"gemm", "collectives"}:
        parser.error(f"there are no rows called {', '.join(sorted(unknown))}")
    os.environ["JAXCOLL_BACKEND"] = "native"
    devices = np.array(jax.devices())
    if devices[0].platform != "gpu" and not arguments.check:
        sys.exit("JAX finds no GPU")
    shapes, sizes = ([(16, 32, 16)], _SIZES[:1]) if arguments.check else (_SHAPES, _SIZES)
    errors = os.environ.get("JAXCOLL_CUDA_ERRORS", "immediate")
    print(f"{devices.size} x {devices[0].device_kind}, jax {jax.__version__}, {errors} errors")

    suites = [_matmul_rows(Mesh(devices[:1], "x"), shapes)] if "gemm" in wanted else []
    if "collectives" in wanted and devices.size == 1:
        print("The collectives need two or more GPUs.")
    elif "collectives" in wanted:
        mesh = Mesh(devices, "x")
        suites += [_collective_rows(mesh, sizes), _matmul_rows(mesh, shapes)]
    for suite in suites:
        for row in suite:
            _measure(*row)


if __name__ == "__main__":
    main()
