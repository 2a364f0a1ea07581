"""What diloco.py runs beside the example: plain DiLoCo on the same data, and one outer step's sum on hivemind."""

import os
import sys
import time
from pathlib import Path

HELD_OUT, LENGTH, RATE = 16, 128, 1e-4  # as in the example


def train_plain(text: str, name: str, rounds: str, local_steps: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import aiocoll

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    with open(text, encoding="utf-8-sig") as file:
        sequences = torch.tensor(tokenizer(file.read(), verbose=False).input_ids).unfold(0, LENGTH, LENGTH)
    training, held_out = sequences[:-HELD_OUT], sequences[-HELD_OUT:]
    weights = [parameter.detach().clone() for parameter in model.parameters()]
    outer = torch.optim.SGD(weights, lr=0.7, momentum=0.9, nesterov=True)
    inner = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    model.train()
    with aiocoll.init() as group:
        for number in range(int(rounds)):
            began = time.monotonic()
            for step in range(number * int(local_steps), (number + 1) * int(local_steps)):
                torch.manual_seed(step * 4096 + group.rank)
                batch = training[torch.randint(len(training), (1,))]
                model(batch, labels=batch).loss.backward()
                inner.step()
                inner.zero_grad()
            trained = time.monotonic()
            for weight, own in zip(weights, model.parameters(), strict=True):
                weight.grad = weight - own.detach()
            group.barrier()
            met = time.monotonic()
            group.all_reduce([weight.grad for weight in weights], "avg", "int8")
            print(f"the outer step's sum of {sum(map(torch.numel, weights))} took {time.monotonic() - met:.2f} s")
            outer.step()
            for weight, own in zip(weights, model.parameters(), strict=True):
                own.detach().copy_(weight)
            took, idle = time.monotonic() - began, time.monotonic() - trained
            print(f"round {number + 1} on rank {group.rank}: {took:.2f} s, of which {idle:.2f} s not training")
    if group.rank == 0:
        with torch.no_grad():
            loss = torch.stack([model.eval()(one, labels=one).loss for one in held_out.split(1)]).mean()
        print(f"held-out loss after {rounds} rounds: {loss:.6f}")


def sum_on_hivemind(count: str, folder: str) -> None:
    """With its own quantization to 8 bits, in tensors of a million. The time includes its finding of the group."""
    import hivemind
    import torch
    from hivemind.compression import Uniform8BitQuantization

    rank, size, address = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(folder, "address")
    while rank and not address.exists():
        time.sleep(0.1)
    own = f"/ip4/{os.environ['HOST_ADDRESS']}/tcp/0"
    table = hivemind.DHT([address.read_text()] if rank else None, host_maddrs=[own], nat_port_map=False, start=True)
    if not rank:
        address.with_suffix(".new").write_text(str(table.get_visible_maddrs()[0]))
        address.with_suffix(".new").rename(address)
    options = {"target_group_size": size, "min_group_size": size, "compression": Uniform8BitQuantization()}
    moves = [each.clone() for each in torch.randn(int(count)).split(1 << 20)]
    averager = hivemind.DecentralizedAverager(moves, table, prefix="diloco", start=True, **options)
    for number in range(3):
        began = time.monotonic()
        averager.step(timeout=120)
        if number:  # the first waits for the other hosts to start
            print(f"the outer step's sum of {count} took {time.monotonic() - began:.2f} s")
    with averager.get_tensors() as averaged:  # it only logs a failure, as it has with NumPy 2.4
        if max(each.std() for each in averaged) > 0.9:
            raise SystemExit("hivemind has not averaged")
    time.sleep(2)  # or the others might lack its last part
    averager.shutdown()
    table.shutdown()


if __name__ == "__main__":
    {"plain": train_plain, "hivemind": sum_on_hivemind}[sys.argv[1]](*sys.argv[2:])
