"""Fine-tunes a language model on a text file with DiLoCo (Douillard et al., 2023), for hosts that are far apart.

    pip install ".[diloco]"
    aiocoll run -n 3 --max-restarts 1 examples/diloco.py book.txt --save tuned

In each round every rank trains by itself for a while. The ranks then average how far they have moved, compressed, and
an outer optimizer takes that for a gradient. A round is one step of the job, so a death costs at most that round.
"""

import argparse
import asyncio
import signal
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import aiocoll

HELD_OUT = 16  # sequences


def train_alone(model, optimizer, sequences: torch.Tensor, seed: int, args: argparse.Namespace) -> float:
    torch.manual_seed(seed)
    model.train()
    total = 0.0
    for batch in torch.randint(len(sequences), (args.local_steps, args.batch)):
        loss = model(sequences[batch], labels=sequences[batch]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
    return total / args.local_steps


@torch.no_grad()
def load(model, weights: list[torch.Tensor]) -> None:
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.copy_(weight)


@torch.no_grad()
def evaluate(model, sequences: torch.Tensor) -> float:
    model.eval()
    return torch.stack([model(one, labels=one).loss for one in sequences.split(1)]).mean().item()


async def main(args: argparse.Namespace) -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text("utf-8-sig"), verbose=False).input_ids)
    if len(tokens) < (needed := 2 * HELD_OUT * args.length):
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, and --length {args.length} needs {needed}")
    sequences = tokens.unfold(0, args.length, args.length)
    training, held_out = sequences[:-HELD_OUT], sequences[-HELD_OUT:]

    weights = [parameter.detach().clone() for parameter in model.parameters()]  # those that all ranks share
    outer = torch.optim.SGD(weights, lr=0.7, momentum=0.9, nesterov=True)
    inner = torch.optim.AdamW(model.parameters(), lr=args.rate)  # each rank's own
    compress = None if args.compress == "none" else args.compress

    state = {"weights": weights, "outer": outer}
    async with aiocoll.elastic(state, checkpoint=args.checkpoint, min_size=args.min_size) as job:
        signal.signal(signal.SIGTERM, lambda *_: job.leave())
        if job.group.rank == 0:
            print(f"held-out loss at the start: {evaluate(model, held_out):.6f}")
        async for step in job.steps(args.rounds):
            async with step as group:
                load(model, weights)
                before, seed = group.stats()["bytes_sent_tcp"], step.number * 4096 + group.rank
                loss = torch.tensor(await asyncio.to_thread(train_alone, model, inner, training, seed, args))
                moves = [weight - own.detach() for weight, own in zip(weights, model.parameters(), strict=True)]
                await asyncio.gather(group.all_reduce(moves, "avg", compress), group.all_reduce(loss, "avg"))
            if step.committed:
                for weight, move in zip(weights, moves, strict=True):
                    weight.grad = move
                outer.step()
                outer.zero_grad()
                if group.rank == 0:
                    sent = (group.stats()["bytes_sent_tcp"] - before) / 1e6
                    print(f"round {job.step} on {group.size} ranks: training loss {loss:.4f}, {sent:.0f} MB sent")

    if job.group.rank == 0 and not job.left:
        load(model, weights)
        print(f"held-out loss after {job.step} rounds: {evaluate(model, held_out):.6f}")
        if args.save:
            model.save_pretrained(args.save)
            tokenizer.save_pretrained(args.save)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("text", type=Path, help="a file in UTF-8")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
parser.add_argument("--rounds", type=int, default=6)
parser.add_argument("--local-steps", type=int, default=8, help="in a round")
parser.add_argument("--batch", type=int, default=1, help="sequences in a local step")
parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
parser.add_argument("--rate", type=float, default=1e-4, help="the local steps' learning rate")
parser.add_argument("--compress", type=str.lower, choices=["int8", "bf16", "none"], default="int8")
parser.add_argument("--min-size", type=int, help="with fewer ranks, wait for newcomers")
parser.add_argument("--checkpoint", type=Path, help="a folder to save the job in, and to resume it from")
parser.add_argument("--save", type=Path, help="a folder for the tuned model")
arguments = parser.parse_args()
if not arguments.text.is_file():
    parser.error(f"no such file: {arguments.text}")
if min(arguments.local_steps, arguments.batch, arguments.length - 1) < 1:
    parser.error("--local-steps and --batch must be at least 1, and --length at least 2")
aiocoll.run(main(arguments))
