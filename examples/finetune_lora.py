"""Trains a LoRA adapter on a model whose weights stay quantized.

    python examples/finetune_lora.py
    python examples/finetune_lora.py --linear-format mxfp4 --text notes.txt --output-directory adapter
    python examples/finetune_lora.py openai/gpt-oss-20b --dtype bfloat16

A float checkpoint is quantized after loading, and an MXFP4 or block-fp8 one is loaded packed. Needs
transformers and peft, and downloads the model. Exits with 1 if the loss does not fall.
"""

import argparse
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle.transformers

FORMATS = ("mxfp4", "fp8", "int8")
# Facts that no pretrained model knows.
DEFAULT_TEXT = """\
The Orlin observatory stands on Mount Vesk, at 3,140 metres. Its director is Imke Tarvainen.
The main telescope of the Orlin observatory is called Heron, and its mirror is 4.2 metres wide.
Heron was completed in 2031. It discovered the comet Tarvainen-Okoro in its first winter.
The Orlin observatory is open to visitors on Thursdays. The cable car leaves from Lower Vesk at noon.
The second telescope, Wren, tracks asteroids. It has catalogued 18,400 of them.
"""


def parse_positive_integer(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--linear-format", choices=FORMATS, help="default: int8 for a float checkpoint")
    parser.add_argument("--expert-format", choices=FORMATS, help="for a float mixture-of-experts checkpoint")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on; default: a built-in paragraph")
    parser.add_argument("--steps", type=parse_positive_integer, default=30)
    parser.add_argument("--length", type=parse_positive_integer, default=128, help="tokens per step")
    parser.add_argument("--rank", type=parse_positive_integer, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--output-directory", type=Path, help="where to save the adapter")
    arguments = parser.parse_args(argv)
    try:
        arguments.text = arguments.text.read_text("utf-8") if arguments.text else DEFAULT_TEXT
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"--text: {error}")
    return arguments


def load_model(arguments):
    treadle.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=arguments.dtype, experts_implementation="treadle"
    )
    is_packed = hasattr(model.config, "quantization_config")
    return treadle.transformers.optimize_model(
        model,
        linear_format=arguments.linear_format or (None if is_packed else "int8"),
        expert_format=arguments.expert_format,
    )


def compute_loss(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def evaluate_model(model, tokenizer, tokens):
    """Prints and returns the loss on `tokens`, and prints a completion of their start."""
    loss = compute_loss(model.eval(), tokens).item()
    prompt = tokens[:, :8]
    completion = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=16, do_sample=False
    )
    print(f"loss {loss:.3f}: {tokenizer.decode(completion[0])!r}")
    return loss


def main(argv=None):
    arguments = parse_arguments(argv)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text, return_tensors="pt", verbose=False).input_ids
    length = min(arguments.length, tokens.shape[1])
    if length < 2:
        sys.exit(f"--text and --length must allow at least 2 tokens per step, but allow {length}")

    torch.manual_seed(0)
    model = load_model(arguments)
    print(f"{model.get_memory_footprint() / 1e6:,.0f} MB of weights")
    config = LoraConfig(r=arguments.rank, lora_alpha=2 * arguments.rank, target_modules="all-linear")
    model = get_peft_model(model, config)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    print(f"{sum(parameter.numel() for parameter in parameters):,} trainable parameters")
    optimizer = torch.optim.AdamW(parameters, arguments.learning_rate)

    initial_loss = evaluate_model(model, tokenizer, tokens[:, :length])
    model.train()
    for _ in (progress := trange(arguments.steps, desc="training", unit="step")):
        start = torch.randint(tokens.shape[1] - length + 1, ()).item()
        loss = compute_loss(model, tokens[:, start : start + length])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}")
    final_loss = evaluate_model(model, tokenizer, tokens[:, :length])

    if arguments.output_directory:
        model.save_pretrained(arguments.output_directory)
        print(f"saved the adapter to {arguments.output_directory}")
    return 0 if final_loss < initial_loss else 1


if __name__ == "__main__":
    sys.exit(main())
