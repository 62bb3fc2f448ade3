"""ragged_all_to_all."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxcoll._src.collectives import gather, move_rows
from jaxcoll._src.core import checks, groups, tracing
from jaxcoll._src.core.groups import AxisName, Group, IndexGroups


def ragged_all_to_all(
    operand: Any,
    output: Any,
    input_offsets: Any,
    send_sizes: Any,
    output_offsets: Any,
    recv_sizes: Any,
    *,
    axis_name: AxisName,
    axis_index_groups: IndexGroups = None,
) -> jax.Array:
    """Exchanges slices of rows whose sizes are data, like `lax.ragged_all_to_all`.

    Slice i, `send_sizes[i]` rows of `operand` from `input_offsets[i]`, goes to its rank's `output`
    at `output_offsets[i]`. There are equally many slices for each rank, in rank order. If rank 0
    holds `[1, 2, 2]` split 1, 2 and rank 1 holds `[3, 4]` split 1, 1, they can get `[1, 3]` and
    `[2, 2, 4]`. Other rows of `output` stay as they are.
    """
    group = groups.resolve("ragged_all_to_all", axis_name, axis_index_groups)
    operand, output = jnp.asarray(operand), jnp.asarray(output)
    if min(operand.ndim, output.ndim) == 0 or operand.shape[1:] != output.shape[1:]:
        raise ValueError(
            f"{group.op}: operand {operand.shape} and output {output.shape} "
            "must have rows of one shape"
        )
    if operand.dtype != output.dtype:
        raise TypeError(f"{group.op}: operand is {operand.dtype} but output is {output.dtype}")
    lists = {
        "input_offsets": input_offsets,
        "send_sizes": send_sizes,
        "output_offsets": output_offsets,
        "recv_sizes": recv_sizes,
    }
    mine = [tracing.as_int32(group.op, name, values) for name, values in lists.items()]
    shapes = {name: values.shape for name, values in zip(lists, mine, strict=True)}
    if len(set(shapes.values())) > 1 or mine[0].ndim != 1 or mine[0].size == 0:
        raise ValueError(f"{group.op}: {shapes} must be one-dimensional, equal and not empty")
    return _exchange(operand, output, mine, group)


@partial(jax.jit, static_argnums=3, inline=True)  # or a call outside jit compiles each step
def _exchange(
    operand: jax.Array, output: jax.Array, mine: list[jax.Array], group: Group
) -> jax.Array:
    slices = tracing.divide(group.op, "send_sizes", mine[0].size, group.size)

    # Every rank sees every list, so all find the same mistake. Indexed [list, rank, peer, slice].
    table = gather.gather(jnp.stack(mine)[:, None], group, 1)
    table = table.reshape(4, group.size, group.size, slices)
    zero = _check_table(group, table, operand.shape[0], output.shape[0])
    send = move_rows.Spans(mine[0], mine[1] + zero)
    recv = move_rows.Spans(table[2, :, group.rank()].ravel(), mine[3])
    return move_rows.move_rows(operand, send, recv, group, rows=output.shape[0], base=output)


def _check_table(group: Group, table: jax.Array, inputs: Any, outputs: Any) -> jax.Array:
    starts, sizes, targets, expected = table
    expected = expected.swapaxes(0, 1)
    source, target, _ = jnp.indices(sizes.shape)

    def check_range(offsets: jax.Array, rows: Any, array: str) -> jax.Array:
        is_wrong = (sizes < 0) | ((sizes > 0) & ((offsets < 0) | (offsets > rows - sizes)))
        message = (
            "rank {} sends rank {} {} rows at offset {}, which is out of range for "
            f"the {{}} rows of {array}"
        )
        return checks.check(group, is_wrong, message, source, target, sizes, offsets, rows)

    disagree = "rank {} has {} in send_sizes where rank {} has {} in recv_sizes"
    return (
        check_range(starts, inputs, "operand")
        + check_range(targets, outputs, "output")
        + checks.check(group, sizes != expected, disagree, source, sizes, target, expected)
    )
