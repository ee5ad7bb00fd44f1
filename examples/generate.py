"""Streams text from a pretrained model, with `optimize_model` and then with stock transformers.

    python examples/generate.py
    python examples/generate.py --format int8 --activation-format int8 --kv-format int8
    python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct --prompt "What is a KV cache?"

Needs transformers, and downloads the model. Decoding is greedy. Prints the speed and the memory of each run.
"""

import argparse
import sys
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer, logging

import treadle.transformers

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMNS = ("prefill tokens/s", "decode tokens/s", "weights MB", "KV cache MB")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a model's name or directory")
    parser.add_argument("--prompt", default="Explain how a sewing machine works.")
    parser.add_argument("--tokens", type=int, default=128, help="maximum tokens to generate (default: 128)")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--format", choices=["int8", "fp8", "mxfp4"], help="of linear and expert weights")
    parser.add_argument("--activation-format", choices=["int8"], help="of the inputs of quantized layers")
    parser.add_argument("--kv-format", choices=["int8", "fp8"])
    parser.add_argument("--skip-stock", action="store_true", help="for a model that fits only when packed")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error(f"--tokens must be at least 2, but is {arguments.tokens}")
    return arguments


class TimedStreamer(TextStreamer):
    """Prints the generated text, and records when the prompt and each token arrive."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def count_megabytes(values: Iterable[object]) -> float:
    """Returns the size of the distinct storages of the tensors among `values`."""
    storages = [value.untyped_storage() for value in values if isinstance(value, torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 1e6


def encode_prompt(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def stream_text(model: Any, tokenizer: Any, arguments: argparse.Namespace) -> list[float]:
    """Generates and prints a completion. Returns the values of `COLUMNS`."""
    inputs = encode_prompt(tokenizer, arguments.prompt)
    options = {"do_sample": False, "min_new_tokens": 2, "return_dict_in_generate": True}
    model.generate(**inputs, max_new_tokens=2, **options)  # warm-up: loads the pages of the weights
    streamer = TimedStreamer(tokenizer)
    result = model.generate(**inputs, max_new_tokens=arguments.tokens, streamer=streamer, **options)
    start_time, first_token_time, *later_times = streamer.times
    return [
        inputs["input_ids"].numel() / (first_token_time - start_time),
        len(later_times) / (later_times[-1] - first_token_time),
        count_megabytes(model.state_dict().values()),
        count_megabytes(tree_leaves([vars(layer) for layer in result.cache.layers])),
    ]


def load_optimized_model(arguments: argparse.Namespace) -> Any:
    treadle.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(  # This keeps a quantized checkpoint packed.
        arguments.model, dtype=arguments.dtype, experts_implementation="treadle"
    )
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    try:
        return treadle.transformers.optimize_model(
            model,
            expert_format=arguments.format if has_experts else None,
            linear_format=arguments.format,
            kv_format=arguments.kv_format,
            activation_format=arguments.activation_format,
        )
    except ValueError as error:
        sys.exit(str(error))


def main() -> None:
    arguments = parse_arguments()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    print(f"{arguments.model}, {arguments.dtype}, {torch.get_num_threads()} threads, {treadle.cpu_path()}")

    print("\n--- Treadle")
    rows = {"Treadle": stream_text(load_optimized_model(arguments), tokenizer, arguments)}
    if not arguments.skip_stock:
        print("\n--- stock transformers")
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
        rows["stock"] = stream_text(model, tokenizer, arguments)
        rows["ratio"] = [ours / stock for ours, stock in zip(rows["Treadle"], rows["stock"], strict=True)]

    print("\n" + " " * 8 + "".join(f"{column:>18}" for column in COLUMNS))
    for name, values in rows.items():
        print(f"{name:8}" + "".join(f"{value:18.2f}" for value in values))


if __name__ == "__main__":
    main()
