"""Each example checks itself against one device. A broken op must make that check fail."""

import pytest
from jax import lax

import jaxcoll
from examples import experts, halo, pipeline


@pytest.mark.parametrize("shape", [(2, 2), (1, 3)])
def test_experts_train_as_on_one_device(shape):
    dropped = experts.run(shape, tokens=24, width=8, steps=3).split()[0]
    assert int(dropped) > 0


@pytest.mark.parametrize("stages", [2, 5])
def test_a_pipeline_trains_as_on_one_device(stages):
    pipeline.run(stages, micro_batches=7, rows=3, width=8, steps=3)


@pytest.mark.parametrize("devices", [1, 2, 5])
def test_halo(devices):
    halo.run(devices, rows=3, columns=7, steps=9)


def test_swapped_expert_weights_are_noticed(monkeypatch):
    combine = jaxcoll.combine_topk
    monkeypatch.setattr(
        jaxcoll, "combine_topk", lambda rows, weights, *rest: combine(rows, weights[:, ::-1], *rest)
    )
    with pytest.raises(AssertionError, match="is wrong"):
        experts.run((1, 2), tokens=24, width=8, steps=2)


def test_a_spoiled_message_is_noticed(monkeypatch):
    send = jaxcoll.send
    monkeypatch.setattr(jaxcoll, "send", lambda token, x, *rest: send(token, x[::-1], *rest))
    with pytest.raises(AssertionError, match="is wrong"):
        pipeline.run(2, micro_batches=2, rows=3, width=8, steps=3)


def test_a_spoiled_halo_is_noticed(monkeypatch):
    put = jaxcoll.put
    monkeypatch.setattr(
        jaxcoll, "put", lambda buf, x, *rest, **options: put(buf, lax.neg(x), *rest, **options)
    )
    with pytest.raises(AssertionError, match="is wrong"):
        halo.run(2, rows=3, columns=5, steps=2)  # a shape of its own, so that it is traced anew
