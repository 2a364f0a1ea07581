"""What can be published, and what can be written to."""

import collections

import ml_dtypes
import numpy as np
import pytest
from weights.support import deliver

from aiocoll import Shard, Shards
from aiocoll._weights import copying


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
async def carry(enter):
    """`await carry(state, into)` publishes under a new name, and returns what `apply` does."""
    pool, names = await enter(), iter(range(1000))

    async def carry(state, into=None, strict=True, **options):
        name = str(next(names))
        async with pool.subscribe(name, into, strict=strict) as updates:
            publisher = pool.publisher(name)
            try:
                await publisher.publish(state, **options)
                return (await anext(updates)).apply()
            finally:
                await publisher.close(timeout=0)

    return carry


async def test_every_kind_of_number_keeps_its_bits_through_changes(enter):
    random, pool = np.random.default_rng(0), await enter(transport="tcp")
    kinds = [*"bBhiqefdFDg", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    state = {str(kind): np.zeros((33, 7), kind) for kind in kinds} | {"empty": np.ones((0, 3)), "scalar": np.array(1.0)}
    publisher, updates = pool.publisher("p"), pool.subscribe("p", into := {k: v.copy() for k, v in state.items()})
    for share in 1, 0.01, 0.5:
        for array in state.values():
            data = array.reshape(-1).view(np.uint8)
            data[:] = np.where(random.random(data.size) < share, random.integers(256, size=data.size), data)
        await deliver(publisher, state, updates)
        assert all(into[key].tobytes() == array.tobytes() for key, array in state.items())


async def test_strides_byte_order_and_the_order_of_keys_do_not_matter(carry):
    whole = np.arange(24.0).reshape(4, 6)
    into = {"b": np.zeros((6, 4), ">f8"), "a": np.zeros((4, 8))[:, 1:7]}
    await carry({"a": whole.astype(">f8"), "b": whole.T}, into)
    assert (into["a"] == whole).all() and (into["b"] == whole.T).all()


async def test_plain_values_travel_beside_the_arrays(carry):
    state = {"step": 7, "config": {"betas": (0.9, 0.99), "name": "x"}, "w": [np.ones(2), None], 3: {}}
    into = {"step": 0, "config": {"betas": None, "name": ""}, "w": [np.zeros(2), 1], 3: None}
    for result in await carry(state, into), await carry(state):
        assert result["w"][0].all() and result | {"w": result["w"][1:]} == state | {"w": [None]}


async def test_dtype_converts_the_floats_alone(carry, torch):
    state = {"t": torch.randn(100), "n": np.linspace(0, 1, 9), "count": torch.tensor(257), "mask": np.ones(2, bool)}
    for dtype in torch.bfloat16, " BFloat16", ml_dtypes.bfloat16:
        result = await carry(state, dtype=dtype)
        assert torch.equal(result["t"], state["t"].bfloat16()) and result["count"] == 257
        assert (result["n"] == state["n"].astype(ml_dtypes.bfloat16)).all() and result["mask"].dtype == bool
    for wrong in torch.int8, "float", "float7":
        with pytest.raises(ValueError, match="dtype"):
            await carry(state, dtype=wrong)


def tied_model(torch):
    model = torch.nn.Sequential(torch.nn.Embedding(4000, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 4000))
    model[2].weight = model[0].weight
    return model


async def test_tied_weights_travel_once_between_modules_and_libraries(enter, torch):
    pool, trained, served = await enter(), tied_model(torch), tied_model(torch)
    untied = {name: tensor.numpy().copy() for name, tensor in tied_model(torch).state_dict().items()}
    subscriptions = pool.subscribe("p", served), pool.subscribe("p", untied)
    await pool.publisher("p").wait_for_subscribers(2)
    assert await deliver(pool.publisher("p"), trained, *subscriptions) < 1.2 * trained[0].weight.nbytes
    for name, tensor in trained.state_dict().items():
        assert torch.equal(served.state_dict()[name], tensor) and (untied[name] == tensor.numpy()).all()


async def test_a_module_whose_state_dict_holds_copies_is_loaded(carry, torch):
    class Scaled(torch.nn.Linear):
        def get_extra_state(self):
            return {"scale": self.scale}

        def set_extra_state(self, state):
            self.scale = state["scale"]

    trained, served = (torch.nn.Sequential(Scaled(2, 2)) for _ in range(2))
    trained[0].scale, served[0].scale = 3, 0
    served.register_state_dict_post_hook(lambda _, state, *__: state.update({"0.bias": state["0.bias"].bfloat16()}))
    await carry(trained.state_dict() | {"0.bias": torch.full((2,), 7).bfloat16()}, served)
    assert (
        served[0].scale == 3 and served[0].bias.tolist() == [7, 7] and torch.equal(served[0].weight, trained[0].weight)
    )


async def test_tied_arrays_take_equal_values_and_refuse_different_ones(carry):
    shared = np.zeros(5)
    await carry({"a": np.ones(5), "b": np.ones(5)}, {"a": shared, "b": shared})
    with pytest.raises(ValueError, match=r"into\['a'\] and into\['b'\] share their memory"):
        await carry({"a": np.full(5, 2.0), "b": np.full(5, 3.0)}, {"a": shared, "b": shared})
    assert (shared == 1).all()


async def test_parameters_and_inference_tensors_are_written_and_autograd_hears(carry, torch):
    with torch.inference_mode():
        frozen = torch.zeros(3)
    parameter = torch.nn.Parameter(torch.zeros(3))
    loss = (parameter * parameter).sum()
    await carry([torch.ones(3, requires_grad=True)] * 2, [frozen, parameter])
    assert frozen.all() and parameter.all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


async def test_jax_arrays_are_published_and_refused_as_into(carry):
    ones = pytest.importorskip("jax.numpy").ones(3, "bfloat16")
    assert (await carry({"w": ones}))["w"].tobytes() == np.asarray(ones).tobytes()
    with pytest.raises(TypeError, match=r"into\['w'\]: JAX's arrays cannot be written"):
        await carry({"w": ones}, {"w": ones})


@pytest.mark.parametrize(
    ("into", "problem"),
    [
        (
            {"a": np.zeros((2, 3))},
            r"state\['b'\]\[0\] is published, but not in into\. If that is meant, pass strict=False",
        ),
        ({"a": np.zeros((2, 3)), "b": [np.zeros(2)], "c": np.zeros(1)}, r"into\['c'\] is not published"),
        ({"model.a": np.zeros((2, 3))}, r"into\['model.a'\] is not published, and state\['a'\] .* has 'model' before"),
        ({"a": np.zeros((1, 3)), "b": [np.zeros(2)]}, r"into\['a'\] is float64 of shape \(1, 3\), but .* \(2, 3\)"),
        ({"a": np.zeros((2, 3)), "b": [np.zeros(2, "f4")]}, r"into\['b'\]\[0\] is float32 .* publish with dtype="),
        ({"a": 0, "b": [np.zeros(2)]}, r"into\['a'\] is a plain value, but it is published as float64"),
    ],
)
async def test_a_state_that_does_not_fit_is_an_error_with_its_path(carry, into, problem):
    with pytest.raises(ValueError, match=problem):
        await carry({"a": np.ones((2, 3)), "b": [np.ones(2)]}, into)
    assert not np.any(into.get("a", 0))


async def test_a_subscriber_that_does_not_fit_harms_no_other(enter, caplog):
    pool = await enter()
    publisher, good, bad = pool.publisher("p"), pool.subscribe("p", np.zeros(3)), pool.subscribe("p", np.zeros(4))
    await deliver(publisher, np.ones(3), good)
    with pytest.raises(ValueError, match="shape"):
        await anext(bad)
    assert "the subscription to 'p' has ended: into is float64 of shape (4,)" in caplog.text
    await publisher.wait(timeout=60)


async def test_without_strict_one_side_may_have_more(carry):
    assert (await carry({"a": np.ones(2), "b": np.ones(2)}, {"b": np.zeros(2)}, strict=False))["b"].all()
    into = await carry({"b": np.ones(2)}, {"b": np.zeros(2), "c": np.zeros(2), "d": 1}, strict=False)
    assert into["b"].all() and not into["c"].any() and into["d"] == 1
    with pytest.raises(ValueError, match=r"into\['x'\] is not published, and state\['a'\] is published"):
        await carry({"a": np.ones(2), "b": np.ones(2)}, {"x": np.zeros(2), "b": np.zeros(2)}, strict=False)


async def test_torchs_wrappers_do_not_change_the_names(carry, torch):
    trained = tied_model(torch)
    for state in torch.nn.DataParallel(trained), torch.compile(trained).state_dict():
        await carry(state, torch.compile(served := tied_model(torch)))
        assert torch.equal(served[0].weight, trained[0].weight)


async def test_a_state_may_change_its_form_between_versions(enter):
    pool = await enter()
    publisher, updates = pool.publisher("p"), pool.subscribe("p")
    for length in 3, 5, 5, 2:
        await publisher.publish({f"w{length}": np.full(length, publisher.version)})
        assert (await anext(updates)).apply()[f"w{length}"].tolist() == [publisher.version - 1] * length


async def test_bad_states_are_refused_at_the_call_and_take_no_version(enter, torch):
    pool, loop = await enter(), {}
    loop["self"] = loop
    bad = [
        ({"w": np.ones(1), "f": print}, TypeError, r"state\['f'\]: cannot send a value of type builtin"),
        ({"w": np.array(["a"])}, TypeError, r"state\['w'\]: its elements must be numbers"),
        ({"w": torch.ones(2, device="meta")}, TypeError, r"state\['w'\]: it must be a dense tensor that has memory"),
        ({(1, 2): np.ones(1)}, TypeError, "keys must be strings or integers"),
        (tied_model(torch).parameters(), TypeError, "this generator has none"),
        (loop, ValueError, "contains itself"),
        (
            {"w": Shard(np.ones(2), 0, 5)},
            ValueError,
            r"state\['w'\] is incomplete: .* elements \[2:5\]. Pass the group",
        ),
    ]
    for state, kind, problem in bad:
        with pytest.raises(kind, match=problem):
            await pool.publisher("p").publish(state)
    assert await pool.publisher("p").publish(np.ones(1)) == 1


async def test_what_cannot_be_written_is_refused_at_subscribe(enter, torch):
    pool, Pair = await enter(), collections.namedtuple("Pair", "w step")
    bad = [
        ({"w": np.frombuffer(bytes(8))}, r"into\['w'\]: it is read-only"),
        ({"w": torch.ones(1).expand(3)}, "its elements share memory"),
        (Pair(np.ones(1), 3), r"into\[1\]: it is no array"),
    ]
    for into, problem in bad:
        with pytest.raises((TypeError, ValueError), match=problem):
            pool.subscribe("p", into)
    with pytest.raises(ValueError, match="name must not be blank"):
        pool.subscribe(" ")


async def test_apply_writes_nothing_if_one_array_no_longer_fits(enter):
    pool, into = await enter(), {"a": np.zeros(2), "b": np.zeros(2)}
    updates = pool.subscribe("p", into)
    await pool.publisher("p").publish({"a": np.ones(2), "b": np.ones(2)})
    update, into["b"] = await anext(updates), np.zeros(3)
    with pytest.raises(ValueError, match=r"into\['b'\] has been added, removed, or given another shape"):
        update.apply()
    assert not into["a"].any()
    into["b"] = np.zeros(2)
    assert update.apply()["b"].all()


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, TimeoutError])
async def test_a_signal_in_apply_leaves_no_mixture(enter, monkeypatch, kind):
    def interrupted(*arguments):
        real(*arguments)
        monkeypatch.undo()
        raise kind

    real, pool, into = copying.copy_in, await enter(), np.zeros((2, 3))
    updates = pool.subscribe("p", list(into))
    await pool.publisher("p").publish([np.ones(3), np.ones(3)])
    update = await anext(updates)
    monkeypatch.setattr(copying, "copy_in", interrupted)
    with pytest.raises(kind):
        update.apply()
    assert into.all()


async def test_a_rank_takes_its_heads_of_a_fused_array(carry):
    whole, own = np.arange(48.0).reshape(4, 12), np.zeros((4, 6))
    await carry(whole, Shards(*(Shard(own[:, 2 * i : 2 * i + 2], (0, 4 * i + 2), (4, 12)) for i in range(3))))
    assert (own == whole[:, [2, 3, 6, 7, 10, 11]]).all()


@pytest.mark.parametrize(
    ("offset", "shape", "problem"),
    [((1,), (4, 4), "a number for each axis"), ((3, 0), (4, 4), "reaches past"), ((-1, 0), (4, 4), "from 0")],
)
def test_a_shard_must_lie_in_its_whole(offset, shape, problem):
    with pytest.raises(ValueError, match=problem):
        Shard(np.ones((2, 2)), offset, shape)
