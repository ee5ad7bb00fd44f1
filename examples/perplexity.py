"""A pretrained model's perplexity on real text, with its attention computed by Treadle and without.

    python examples/perplexity.py
    python examples/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct --dtype bfloat16 --text book.txt
    python examples/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct --dtype bfloat16 --formats

Needs transformers, and downloads the model. Exits with 1 if the two perplexities disagree. With --formats, it
instead prints the perplexity of each quantization option of `optimize_model`.
"""

import argparse
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import treadle.transformers

#: The maximum relative difference between the two perplexities, by dtype.
TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
#: The rows of --formats: the formats of the weights, the activations and the KV cache.
FORMATS = [
    (None, None, None),
    ("int8", None, None),
    ("fp8", None, None),
    ("mxfp4", None, None),
    ("int8", "int8", None),
    ("mxfp4", "int8", None),
    (None, None, "int8"),
    (None, None, "fp8"),
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "model", nargs="?", default="openai-community/gpt2", help="a model's name or directory"
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--tokens", type=int, default=2048, help="maximum tokens to evaluate (default: 2048)")
    parser.add_argument("--context", type=int, default=1024, help="tokens per forward pass (default: 1024)")
    parser.add_argument("--dtype", choices=TOLERANCE, default="float32")
    parser.add_argument("--formats", action="store_true", help="print a table of the quantization options")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.context) < 2:
        parser.error("--tokens and --context must be at least 2")
    if arguments.text and not arguments.text.is_file():
        parser.error(f"--text must be a file, but is {arguments.text}")
    return arguments


@torch.no_grad()
def compute_perplexity(model: torch.nn.Module, tokens: torch.Tensor, context: int) -> float:
    context = min(context, getattr(model.config, "max_position_embeddings", context))
    passages = [passage[None] for passage in tokens.split(context) if len(passage) > 1]
    predicted = [passage.shape[1] - 1 for passage in passages]
    # With a cache, attention reads every key and value from it, so a quantized cache affects every token.
    losses = [model(passage, labels=passage, use_cache=True).loss.item() for passage in passages]
    return math.exp(sum(loss * count for loss, count in zip(losses, predicted, strict=True)) / sum(predicted))


def print_format_table(arguments: argparse.Namespace, tokens: torch.Tensor) -> None:
    print("\n| weights | activations | KV cache | perplexity | change |\n| --- | --- | --- | --- | --- |")
    perplexities = []
    for formats in FORMATS:
        weight_format, activation_format, kv_format = formats
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
        has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
        try:
            treadle.transformers.optimize_model(
                model,
                expert_format=weight_format if has_experts else None,
                linear_format=weight_format,
                activation_format=activation_format,
                kv_format=kv_format,
            )
        except ValueError as error:  # The format does not apply to this model.
            print(error, file=sys.stderr)
            continue
        perplexities.append(compute_perplexity(model, tokens, arguments.context))
        labels = " | ".join(name or arguments.dtype for name in formats)
        print(
            f"| {labels} | {perplexities[-1]:.3f} | {perplexities[-1] / perplexities[0] - 1:+.2%} |",
            flush=True,
        )


def main() -> int:
    arguments = parse_arguments()
    treadle.transformers.register()

    text = arguments.text.read_text("utf-8") if arguments.text else topics["execmodel"] + topics["types"]
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(text, truncation=True, max_length=arguments.tokens).input_ids)
    if len(tokens) < 2:
        sys.exit(f"The text must have at least 2 tokens, but has {len(tokens)}.")
    print(f"{arguments.model}, {arguments.dtype}, {len(tokens)} tokens; CPU path: {treadle.cpu_path()}")
    if arguments.formats:
        logging.disable_progress_bar()
        print_format_table(arguments, tokens)
        return 0

    results = []
    for options in ({}, {"attn_implementation": "treadle", "experts_implementation": "treadle"}):
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype, **options)
        results.append(compute_perplexity(model, tokens, arguments.context))
        print(f"perplexity with {model.config._attn_implementation:8} {results[-1]:.4f}")
        del model

    difference = abs(results[1] / results[0] - 1)
    print(f"relative difference {difference:.1e}; tolerance {TOLERANCE[arguments.dtype]:.0e}")
    return 0 if difference <= TOLERANCE[arguments.dtype] else 1


if __name__ == "__main__":
    sys.exit(main())
