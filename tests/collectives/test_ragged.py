import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, distinct, fails_at_run_time, make_mesh, on_each, run

import jaxcoll

EXAMPLE = {
    "operand": [[1, 2, 2], [3, 4, 0]],
    "output": [[0, 0, 0, 0], [0, 0, 0, 0]],
    "input_offsets": [[0, 1], [0, 1]],
    "send_sizes": [[1, 2], [1, 1]],
    "output_offsets": [[0, 0], [1, 2]],
    "recv_sizes": [[1, 1], [2, 1]],
}


def exchange(*arrays):
    return jaxcoll.ragged_all_to_all(*arrays, axis_name="x")


def test_the_documented_example(backend):
    result = run(exchange, make_mesh(2), *map(np.array, EXAMPLE.values()))
    assert result.tolist() == [[1, 3, 0, 0], [2, 2, 4, 0]]


@settings(max_examples=5)
@given(
    st.integers(0, 999), st.integers(1, 2), st.sampled_from([None, [[2, 0], [1, 3]]]), st.booleans()
)
def test_values_and_gradients_agree_with_numpy(backend, seed, slices, groups, is_batched):
    rng = np.random.default_rng(seed)
    members = groups or [[0, 1, 2, 3]]
    count = len(members[0]) * slices
    sizes = rng.integers(0, 4, (4, count))
    starts = np.stack([rng.permutation(count) * 3 for _ in range(4)])
    places = np.stack([rng.permutation(count) * 4 for _ in range(4)])
    targets, expected_sizes = np.zeros_like(sizes), np.zeros_like(sizes)
    operand, output = distinct(4, 3 * count, 2), -distinct(4, 4 * count, 2)
    cotangent = distinct(*output.shape) + 0.5
    expected, d_operand, d_output = output.copy(), np.zeros_like(operand), cotangent.copy()
    for group in members:
        for source_rank, source in enumerate(group):
            for i in range(count):
                target, j = group[i // slices], source_rank * slices + i % slices
                targets[source, i], expected_sizes[target, j] = places[target, j], sizes[source, i]
                here = np.s_[source, starts[source, i] : starts[source, i] + sizes[source, i]]
                there = np.s_[target, places[target, j] : places[target, j] + sizes[source, i]]
                expected[there], d_operand[here], d_output[there] = (
                    operand[here],
                    cotangent[there],
                    0,
                )

    def program(operand, output, *lists):
        def one(operand, output):
            return jaxcoll.ragged_all_to_all(
                operand, output, *lists, axis_name="x", axis_index_groups=groups
            )

        return (jax.vmap(one, 1, 1) if is_batched else one)(operand, output)

    mapped = on_each(program, make_mesh(4, seed=seed))
    lists = starts, sizes, targets, expected_sizes
    result, pullback = jax.vjp(lambda *arrays: mapped(*arrays, *lists), operand, output)
    for actual, wanted in zip(
        (result, *pullback(cotangent)), (expected, d_operand, d_output), strict=True
    ):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_offsets": [[0, 2], [0, 1]]}, "rank 0 sends rank 1 2 rows at offset 2.*of operand"),
        ({"output_offsets": [[0, 0], [4, 2]]}, "rank 1 sends rank 0 1 rows at offset 4.*of output"),
        ({"recv_sizes": [[1, 1], [1, 2]]}, "rank 0 has 2 in send_sizes where rank 1 has 1"),
        ({"output_offsets": [[0, 0], [1, 1]]}, "row 1 of the output would be written twice"),
    ],
)
def test_bad_lists_are_errors(backend, change, message):
    with fails_at_run_time(message):
        run(exchange, make_mesh(2), *map(np.array, (EXAMPLE | change).values()))
