"""What diloco.py runs beside the example: plain DiLoCo on the same data, and one outer step's sum on pypccl."""

import os
import sys
import time

import numpy as np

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


def sum_on_pccl(count: str) -> None:
    """With its own quantization to 8 bits, and with no encryption, which it lacks."""
    import pccl

    if os.environ["RANK"] == "0":
        master = pccl.MasterNode("0.0.0.0:29500")
        master.run()
    peers = pccl.Communicator(f"{os.environ['MASTER_ADDR']}:29500")
    peers.connect(n_attempts=30)
    while peers.get_attribute(pccl.Attribute.GLOBAL_WORLD_SIZE) < int(os.environ["WORLD_SIZE"]):
        peers.update_topology()
        time.sleep(0.1)
    moves = np.random.default_rng().standard_normal(int(count), np.float32)
    for data in moves[:1000], moves, moves, moves[:1000]:  # the small ones stand for barriers
        began = time.monotonic()
        peers.all_reduce(data, data, op=pccl.ReduceOp.AVG, tag=0, quantization_options=pccl.QuantizationOptions())
        if data is moves:
            print(f"the outer step's sum of {count} took {time.monotonic() - began:.2f} s")
    time.sleep(2)  # since the master goes with rank 0
    os._exit(0)  # its threads would keep the process


if __name__ == "__main__":
    {"plain": train_plain, "pccl": sum_on_pccl}[sys.argv[1]](*sys.argv[2:])
