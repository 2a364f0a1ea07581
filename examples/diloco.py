"""Fine-tunes a language model on a text file with streaming DiLoCo, for hosts that are far apart.

    pip install ".[diloco]"
    aiocoll run -n 3 --max-restarts 1 examples/diloco.py book.txt --save tuned

Every rank trains by itself. Meanwhile the fragments of the model take turns to be averaged, each once a round.
"""

import argparse
import signal
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import aiocoll.torch

HELD_OUT = 16  # sequences


@torch.no_grad()
def evaluate(model, sequences: torch.Tensor) -> float:
    model.eval()
    return torch.stack([model(one, labels=one).loss for one in sequences.split(1)]).mean().item()


def main(args: argparse.Namespace) -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text("utf-8-sig"), verbose=False).input_ids)
    if len(tokens) < (needed := 2 * HELD_OUT * args.length):
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, and --length {args.length} needs {needed}")
    sequences = tokens.unfold(0, args.length, args.length)
    training, held_out = sequences[:-HELD_OUT], sequences[-HELD_OUT:]

    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    inner = torch.optim.AdamW(model.parameters(), lr=args.rate, fused=True)  # not in the state: each starts afresh
    compress = None if args.compress == "none" else args.compress

    with aiocoll.elastic({"model": model, "outer": outer}, checkpoint=args.checkpoint, min_size=args.min_size) as job:
        signal.signal(signal.SIGTERM, lambda *_: job.leave())
        aiocoll.torch.diloco(job, model, outer, every=args.local_steps, fragments=args.fragments, compress=compress)
        if job.step == 0:  # on every rank, so that none starts late
            first = evaluate(model, held_out)
            if job.group.rank == 0:
                print(f"held-out loss at the start: {first:.6f}")
        model.train()
        began, training_time = time.monotonic(), 0.0
        for step in job.steps(args.rounds * args.local_steps):
            with step as group:
                training_time -= time.monotonic()
                torch.manual_seed(step.number * 4096 + group.rank)
                batch = training[torch.randint(len(training), (args.batch,))]
                loss = model(batch, labels=batch).loss
                loss.backward()
                training_time += time.monotonic()
            if step.committed:
                training_time -= time.monotonic()
                inner.step()
                inner.zero_grad()
                training_time += time.monotonic()
                if job.step % args.local_steps == 0:
                    took, number = time.monotonic() - began, job.step // args.local_steps
                    times = f"{took:.2f} s, of which {took - training_time:.2f} s not training"
                    print(f"round {number} on rank {group.rank} of {group.size}: loss {loss.item():.4f}, {times}")
                    began, training_time = time.monotonic(), 0.0

    if job.group.rank == 0 and not job.left:
        print(f"held-out loss after {job.step // args.local_steps} rounds: {evaluate(model, held_out):.6f}")
        if args.save:
            model.save_pretrained(args.save)
            tokenizer.save_pretrained(args.save)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("text", type=Path, help="a file in UTF-8")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
parser.add_argument("--rounds", type=int, default=4)
parser.add_argument("--local-steps", type=int, default=32, help="in a round")
parser.add_argument("--fragments", type=int, help="by default 4")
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
main(arguments)
