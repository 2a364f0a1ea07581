"""distilgpt2 trains on a text file, while HTTP servers generate from its latest weights, each answer from one version.

    pip install ".[examples,diloco]"
    aiocoll run -n 3 --max-restarts inf examples/live_weights.py book.txt
    curl 'localhost:PORT/generate?prompt=The+ship+came+in+at'     # each server prints its port and its pid

Kill a server or the trainer, or stop one. The servers go on after the last step, until Ctrl-C.
"""

import argparse
import asyncio
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from aiohttp import web
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import aiocoll

BATCH, LENGTH, NEW_TOKENS = 4, 48, 12


def training(args: argparse.Namespace) -> Iterator[torch.nn.Module]:
    """Yield the model before the first step, and after each."""
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8-sig"), verbose=False).input_ids
    if len(tokens) < LENGTH:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, and needs {LENGTH}")
    sequences, model = torch.tensor(tokens).unfold(0, LENGTH, LENGTH), AutoModelForCausalLM.from_pretrained(args.model)
    optimizer, batches = torch.optim.AdamW(model.parameters(), lr=args.rate), torch.Generator().manual_seed(0)
    yield model
    for _ in range(args.steps):
        batch = sequences[torch.randint(len(sequences), (BATCH,), generator=batches)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield model


@torch.inference_mode()
def generate(model: torch.nn.Module, prompt: list[int]) -> tuple[list[int], float]:
    """Return the likeliest next tokens, and their log-probability."""
    tokens, total = [], 0.0
    for _ in range(NEW_TOKENS):
        best = model(torch.tensor([prompt + tokens]), logits_to_keep=1).logits[0, -1].float().log_softmax(0).max(0)
        tokens, total = [*tokens, int(best.indices)], total + float(best.values)
    return tokens, total


async def train(pool: aiocoll.Pool, args: argparse.Namespace) -> None:
    publisher = pool.publisher("policy")
    for model in training(args):  # which blocks the loop, and delays no update
        version = await publisher.publish(model, dtype=torch.bfloat16)
        stats = publisher.stats()
        print(f"version {version}: {stats['bytes_sent'] / 1e6:.1f} MB so far, for {stats['subscribers']} servers")
    await asyncio.Event().wait()  # for servers that come when no other is left


class Server:
    def __init__(self, name: str) -> None:
        self.tokenizer, config = AutoTokenizer.from_pretrained(name), AutoConfig.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # it loads no weights
        self.longest, self.version, self.lock = config.max_position_embeddings - NEW_TOKENS, 0, asyncio.Lock()

    async def follow(self, pool: aiocoll.Pool) -> None:
        async for update in pool.subscribe("policy", into=self.model):
            async with self.lock:  # so that no answer spans two versions
                update.apply()
                self.version = update.version

    async def answer(self, request: web.Request) -> web.Response:
        prompt = self.tokenizer(request.query.get("prompt", ""), add_special_tokens=False).input_ids
        if not 0 < len(prompt) <= self.longest:
            return web.json_response({"error": f"prompt must have 1 to {self.longest} tokens"}, status=400)
        async with self.lock:
            if not self.version:
                return web.json_response({"error": "no weights have come yet"}, status=503)
            tokens, logprob = await asyncio.to_thread(generate, self.model, prompt)
            return web.json_response(
                {"text": self.tokenizer.decode(tokens), "logprob": logprob, "version": self.version}
            )


async def main(args: argparse.Namespace) -> None:
    async with aiocoll.pool() as pool:
        if os.environ.get("RANK") == "0":
            return await train(pool, args)
        server, app = Server(args.model), web.Application()
        app.add_routes([web.get("/generate", server.answer)])
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        print(f"pid {os.getpid()} serves on port {runner.addresses[0][1]}")
        await server.follow(pool)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--rate", type=float, default=3e-6)
if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        aiocoll.run(main(parser.parse_args()))
