"""Generates text with a GPT-2 model whose attention heads, hidden units and vocabulary are split over the ranks.

pip install ".[finetune]"
aiocoll run -n 2 examples/tensor_parallel.py "The ship came in at" --check
"""

import argparse
import asyncio
import time
from collections.abc import Awaitable, Callable

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoTokenizer, GPT2LMHeadModel

import aiocoll

AllReduce = Callable[[Tensor], Awaitable[object]]  # sums in place
Cache = list[Tensor]  # a layer's keys and values so far


def share(length: int, rank: int, size: int, unit: int = 1) -> slice:
    """Return a rank's part of so many things, each `unit` wide."""
    return slice(length * rank // size * unit, length * (rank + 1) // size * unit)


class Layer:
    """One rank's part of a transformer block. Each half gives a partial sum, to which only rank 0 adds the bias."""

    def __init__(self, block: torch.nn.Module, rank: int, size: int) -> None:
        attention, mlp = block.attn, block.mlp
        heads = share(attention.num_heads, rank, size, attention.head_dim)
        units = share(mlp.c_fc.nf, rank, size)
        self.norms, self.activation, self.head_size = (block.ln_1, block.ln_2), mlp.act, attention.head_dim
        self.into_heads = [
            each.unflatten(-1, (3, -1))[..., heads].flatten(-2).clone() for each in _affine(attention.c_attn)
        ]
        self.from_heads = attention.c_proj.bias * (rank == 0), attention.c_proj.weight[heads].clone()
        self.into_units = [each[..., units].clone() for each in _affine(mlp.c_fc)]
        self.from_units = mlp.c_proj.bias * (rank == 0), mlp.c_proj.weight[units].clone()

    def attend(self, x: Tensor, cache: Cache) -> Tensor:
        projected = _apply(self.into_heads, self.norms[0](x))
        query, *new = projected.unflatten(1, (3, -1, self.head_size)).permute(1, 2, 0, 3)
        is_prompt = not cache
        cache[:] = new if is_prompt else [torch.cat(pair, 1) for pair in zip(cache, new, strict=True)]
        mixed = functional.scaled_dot_product_attention(query, *cache, is_causal=is_prompt)
        return _apply(self.from_heads, mixed.transpose(0, 1).flatten(1))

    def feed_forward(self, x: Tensor) -> Tensor:
        return _apply(self.from_units, self.activation(_apply(self.into_units, self.norms[1](x))))


def _affine(layer: torch.nn.Module) -> tuple[Tensor, Tensor]:
    return layer.bias, layer.weight


def _apply(affine: "tuple[Tensor, Tensor] | list[Tensor]", x: Tensor) -> Tensor:
    return torch.addmm(affine[0], x, affine[1])


class Shard:
    """One rank's part of the model."""

    def __init__(self, model: GPT2LMHeadModel, rank: int, size: int) -> None:
        if size > model.config.n_head:
            raise SystemExit(f"the model has {model.config.n_head} heads, which is too few for {size} ranks")
        body = model.requires_grad_(False).transformer
        self.rank, self.size, self.words = rank, size, share(model.config.vocab_size, rank, size)
        self.embeddings, self.positions, self.norm = body.wte.weight[self.words].clone(), body.wpe.weight, body.ln_f
        self.layers = [Layer(block, rank, size) for block in body.h]

    async def generate(self, prompt: list[int], count: int, all_reduce: AllReduce) -> list[int]:
        """Return the likeliest next token, `count` times over. Every rank gets the same."""
        tokens, seen, caches = list(prompt), 0, [[] for _ in self.layers]
        for _ in range(count):
            x = self._embed(tokens[seen:])
            await all_reduce(x)
            x += self.positions[seen : len(tokens)]
            for layer, cache in zip(self.layers, caches, strict=True):
                await all_reduce(update := layer.attend(x, cache))
                x += update
                await all_reduce(update := layer.feed_forward(x))
                x += update
            score, word = (self.embeddings @ self.norm(x[-1])).max(0)
            candidates = torch.zeros(self.size, 2, dtype=torch.float64)
            candidates[self.rank, 0], candidates[self.rank, 1] = score, self.words.start + word
            await all_reduce(candidates)
            seen = len(tokens)
            tokens.append(int(candidates[candidates[:, 0].argmax(), 1]))
        return tokens[len(prompt) :]

    def _embed(self, tokens: list[int]) -> Tensor:
        """Return the embeddings that this rank has, and zeros for the others."""
        rows = torch.tensor(tokens) - self.words.start
        nearest = rows.clamp(0, len(self.embeddings) - 1)
        return self.embeddings[nearest] * (rows == nearest)[:, None]


def in_one_process(model: GPT2LMHeadModel, prompt: list[int], count: int) -> list[int]:
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


async def main(args: argparse.Namespace) -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), GPT2LMHeadModel.from_pretrained(args.model)
    prompt = tokenizer(args.prompt, add_special_tokens=False).input_ids
    if not prompt or args.tokens < 1 or len(prompt) + args.tokens > model.config.n_positions:
        raise SystemExit(
            f"the prompt and --tokens must each be 1 or more, and together at most {model.config.n_positions}"
        )
    async with aiocoll.init() as group:
        shard = Shard(model, group.rank, group.size)
        if not (args.check and group.rank == 0):
            del model  # each rank keeps only its part
        await group.barrier()
        started = time.perf_counter()
        tokens = await shard.generate(prompt, args.tokens, group.all_reduce)
        rate = args.tokens / (time.perf_counter() - started)
    if group.rank == 0:
        print(tokenizer.decode(prompt + tokens))
        print(f"{rate:.1f} tokens a second on {group.size} ranks")
        if args.check and tokens != in_one_process(model, prompt, args.tokens):
            raise SystemExit("one process gives other tokens")
        if args.check:
            print("one process gives the same tokens")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("prompt", nargs="?", default="The ship came in at")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
parser.add_argument("--check", action="store_true", help="compare with the whole model in one process")

if __name__ == "__main__":
    asyncio.run(main(parser.parse_args()))
