"""Models in DDP that are given a batch of no rows. Each must train as in one process."""

import collections
import contextlib
import dataclasses

import pytest
from elastic.forked import run

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.functional import cross_entropy  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

import aiocoll.torch  # noqa: E402


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Input:
    features: collections.UserDict


class Model(nn.Module):
    def __init__(self, style, refuses):
        super().__init__()
        self.style, self.refuses = style, refuses
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3 if style == "experts" else 1))
        self.memory = nn.GRU(1, 3, batch_first=True) if style in ("recurrent", "packed") else None
        self.scale = nn.Parameter(torch.zeros(())) if style == "scaled parts" else None
        self.calls = self.rows = 0
        self.register_buffer("rows_seen", torch.zeros(()))

    def forward(self, x, other=None):
        if self.style == "parts":
            self.rows_seen += len(x)
        if self.style == "records":
            x = x.features["x"]
        self.rows += len(x)
        if self.refuses:
            x = x.view(len(x), -1)
        self.calls += 1
        match self.style:
            case "experts":
                y = x.new_zeros(len(x), 3)
                for expert in other.unique():
                    y[other == expert] = self.layers[expert](x[other == expert])
                return y
            case "communicates":
                sums = torch.cat([x.sum(0), x.new_tensor([len(x)])])
                if dist.is_initialized():
                    dist.all_reduce(sums)
                return self.layers[0](x - sums[:3] / sums[3] / 2)
            case "recurrent":
                return self.memory(self.layers[0](x)[..., None], other)
            case "packed":
                return self.memory(nn.utils.rnn.pack_padded_sequence(self.layers[0](x)[..., None], other, True))
            case "warms up":
                return self.layers[0](x) * self.calls
            case "scaled parts":
                return cross_entropy(self.layers[0](x), other) * (-self.scale).exp() + self.scale
            case "tokens":
                return Output(self.layers[0](x.repeat_interleave(4, 0)))
            case "sums":
                y = self.layers[0](x)
                return {"loss": cross_entropy(y, other), "sum": y.sum().detach(), "rows": len(y)}
        return self.layers[0](x)


def backward(style, models, x, y):
    """Returns what the program would add up over the ranks, for its log."""
    model, logged = models[0], 0.0
    match style:
        case "experts":
            loss = cross_entropy(model(x, y), y)
        case "recurrent":
            loss = cross_entropy(model(x, other=x.new_zeros(1, len(x), 3))[1][-1], y)
        case "packed":
            loss = cross_entropy(model(x, [3] * len(x))[1][-1], y)
        case "records":
            loss = cross_entropy(model(Input(collections.UserDict(x=x))), y)
        case "warms up":
            before = (inner := getattr(model, "module", model)).rows
            loss, logged = cross_entropy(model(x), y), inner.rows - before
        case "tokens":
            loss = cross_entropy(model(x).logits, y.repeat_interleave(4))
        case "sums":
            output = model(x, y)
            loss, logged = output["loss"], output["sum"].item() + output["rows"]
        case "chain":
            loss = cross_entropy(models[1](model(x).tanh()), y)
        case "penalty":
            logits = model(x := x.clone().requires_grad_())
            (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
            loss = cross_entropy(logits, y) + slope.square().sum(1).mean()
        case "parts" | "scaled parts":
            for number, (part, wanted) in enumerate(zip(x.tensor_split(4), y.tensor_split(4), strict=True), 1):
                with getattr(model, "no_sync" if number < 4 else "", contextlib.nullcontext)():
                    if len(part) or isinstance(model, DistributedDataParallel):
                        loss = cross_entropy(model(part), wanted) if style == "parts" else model(part, wanted)
                        (loss * len(part) / max(len(x), 1)).backward()
            return logged
        case _:
            loss = cross_entropy(model(x), y)
    loss.backward()
    return logged


def train(style, refuses, is_alone=False):
    """An epoch's second batch has one row, which is not for the first expert."""
    torch.manual_seed(0)
    models = nn.ModuleList(Model(style, refuses) for _ in range(1 + (style == "chain"))).double()
    data = torch.utils.data.TensorDataset(torch.randn(7, 3).double(), torch.tensor([0, 1, 2, 0, 1, 2, 2]))
    optimizer, log = torch.optim.AdamW(models.parameters(), 0.05), 0.0
    if is_alone:
        for x, y in [*torch.utils.data.DataLoader(data, 6)] * 2:
            log += backward(style, models, x, y)
            optimizer.step()
            optimizer.zero_grad()
    else:
        with aiocoll.elastic({"models": models, "optimizer": optimizer}) as job:
            aiocoll.torch.process_group(job)
            ddps = [DistributedDataParallel(each, find_unused_parameters=style == "experts") for each in models]
            for step, (x, y) in aiocoll.torch.batches(job, data, 6, epochs=2):
                with step as group:
                    logged = group.all_reduce(backward(style, ddps, x, y))
                if step.committed:
                    log += logged
                    optimizer.step()
                    optimizer.zero_grad()
    return [log, *nn.utils.parameters_to_vector(models.parameters()).tolist()], models[0].rows_seen.item()


@pytest.mark.parametrize("refuses", [False, True])
@pytest.mark.parametrize(
    "style",
    [
        "experts",
        "recurrent",
        "packed",
        "records",
        "warms up",
        "tokens",
        "sums",
        "chain",
        "penalty",
        "parts",
        "scaled parts",
    ],
)
async def test_the_weights_and_the_log_are_one_processs(style, refuses):
    expected, _ = train(style, False, is_alone=True)
    rows_of_rank_0 = 2 * (2 + 1) if style == "parts" else 0
    assert await run(train, style, refuses) == [(pytest.approx(expected), rows_of_rank_0)] * 3


async def test_a_model_that_communicates_counts_no_rows_for_an_empty_share():
    expected, _ = train("communicates", False, is_alone=True)
    assert await run(train, "communicates", False) == [(pytest.approx(expected), 0)] * 3


async def test_and_if_it_also_refuses_one_those_ranks_raise():
    expected, _ = train("communicates", False, is_alone=True)
    result, *errors = await run(train, "communicates", True)
    assert result == (pytest.approx(expected), 0)
    assert all("cannot reshape tensor of 0 elements" in str(each) for each in errors)


def add_up_an_empty_part():
    model = Model("scaled parts", False)
    with aiocoll.elastic({"model": model}) as job:
        ddp = DistributedDataParallel(model, process_group=aiocoll.torch.process_group(job))
        x, y = torch.ones(1, 3), torch.zeros(1, dtype=torch.long)
        for step in job.steps(1):
            with step:
                (ddp(x, y) + 0 * ddp(x[:0], y[:0])).backward()
    return model.scale.grad.isnan().item()


async def test_a_nan_is_not_dropped_together_with_the_gradient_of_real_rows():
    assert await run(add_up_an_empty_part) == [True] * 3
