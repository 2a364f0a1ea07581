"""Fine-tunes a language model on a text file with transformers' `Trainer`, compiled, on the backend that you name.

pip install ".[finetune]"
aiocoll run -n 2 examples/finetune.py book.txt --save tuned
aiocoll run -n 2 examples/finetune.py book.txt --backend gloo   # the same losses
"""

import argparse
import gc
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, default_data_collator

import aiocoll.torch  # noqa: F401  # not needed from torch 2.14


def train(args: argparse.Namespace) -> list[float]:
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text("utf-8-sig"), verbose=False).input_ids)
    if len(tokens) < (needed := dist.get_world_size() * args.batch * args.length):
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, and one step needs {needed}")
    dataset = [{"input_ids": each, "labels": each} for each in tokens.unfold(0, args.length, args.length)]
    with tempfile.TemporaryDirectory() as scratch:
        options = TrainingArguments(
            scratch,
            use_cpu=True,
            torch_compile=True,
            torch_compile_backend=args.compiler,
            max_steps=args.steps,
            learning_rate=args.rate,
            per_device_train_batch_size=args.batch,
            dataloader_drop_last=True,
            ddp_find_unused_parameters=False,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = Trainer(model, options, default_data_collator, dataset, processing_class=tokenizer)
        trainer.train()
        if args.save:
            trainer.save_model(args.save)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def finetune(args: argparse.Namespace) -> list[float]:
    dist.init_process_group(args.backend)  # first: Trainer takes a group that exists, but refuses the name
    losses = train(args)
    if dist.get_rank() == 0:
        print(f"losses on {args.backend}:", *(f"{loss:.6f}" for loss in losses))
    gc.collect()  # the model goes first: Gloo can deadlock if a DDP model is the last to hold its group
    dist.destroy_process_group()
    return losses


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("--backend", default="aiocoll")
parser.add_argument("--compiler", default="inductor", help="torch.compile's backend")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--rate", type=float, default=5e-5)
parser.add_argument("--batch", type=int, default=2, help="sequences for each rank")
parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
parser.add_argument("--save", help="a folder for the tuned model")

if __name__ == "__main__":
    finetune(parser.parse_args())
