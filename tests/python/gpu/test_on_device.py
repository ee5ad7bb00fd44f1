"""The public functions on real CUDA tensors: streams, graphs, synchronization and device-side assertions."""

import re
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import backend
import treadle
from gpu.programs import CAPTURABLE, OPERATORS, PROGRAMS, Program
from operators.catalog import CATALOG, DIFFERENTIABLE, make_example
from operators.harness import make_int32, randn
from operators.layouts import make_attention_call
from support import assert_same_bits, compute_rms
from treadle import reference

pytestmark = backend.needs_gpu

DEVICE = "cuda"
SLEEP_CYCLES = 200_000_000  # about 0.1 s


def assert_fp32_close(actual, expected):
    """Compares two fp32 evaluations. The operator tests check the accuracy of each against fp64."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_device=False)


def capture_graph(function):
    """Captures `function` in a CUDA graph. Returns its output tensors and the graph's `replay` method."""
    warm_up_stream = torch.cuda.Stream()
    warm_up_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up_stream):
        function()
    torch.cuda.current_stream().wait_stream(warm_up_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return results, graph.replay


def copy_inputs(target, source):
    for label, x in target.call.tensors.items():
        x.copy_(source.call.tensors[label])


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_match_cpu_tensors(name):
    program = PROGRAMS[name]()
    actual = program.to(DEVICE).evaluate()
    assert {x.device.type for x in actual} == {DEVICE}
    assert_fp32_close(actual, program.evaluate())


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_call_synchronizes(name):
    program = PROGRAMS[name]().to(DEVICE)
    expected = program.evaluate()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = program.evaluate()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_fp32_close(actual, expected)


@pytest.mark.parametrize("name", OPERATORS)
def test_work_is_queued_on_the_current_stream(name):
    """The inputs are written after a delay on a side stream, so a kernel on another stream reads old data."""
    program, new_program = (OPERATORS[name]().to(DEVICE) for _ in range(2))
    expected = new_program.evaluate()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLEEP_CYCLES)
        copy_inputs(program, new_program)
        actual = program.evaluate()
    torch.cuda.synchronize()
    assert_fp32_close(actual, expected)


@pytest.mark.parametrize("name", CAPTURABLE)
def test_graph_replays_with_new_values(name):
    program = CAPTURABLE[name]().to(DEVICE)
    results, replay = capture_graph(program.evaluate)
    for _ in range(2):
        new_program = CAPTURABLE[name]().to(DEVICE)
        copy_inputs(program, new_program)
        replay()
        assert_fp32_close(results, new_program.evaluate())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("attention_paged", {"seqused_k": [17, 0]}),
        ("attention_packed", {"cu_seqlens_q": [0, 5, 60, 90], "seqused_q": [5, 50, 0]}),
        ("sparse_attention_paged", {"seqused_k": [100, 3]}),
        ("compressed_attention_paged", {"seqlens": [90, 7]}),
        ("nsa_attention_paged", {"seqlens": [41, 60]}),
        ("append_kv", {"start": [0, 7]}),
        ("compress_packed", {"cu_seqlens": [0, 9, 100, 131]}),
        ("grouped_matmul", {"sizes": [0, 69, 1]}),
        ("grouped_bias_add_grad", {"sizes": [70, 0, 0]}),
    ],
)
def test_graph_replays_with_new_lengths(name, changes):
    program = Program(make_example(name)).to(DEVICE)
    results, replay = capture_graph(program.evaluate)
    for label, values in changes.items():
        program.call[label].copy_(make_int32(values))
    replay()
    assert_fp32_close(results, program.evaluate())


def test_dropout_uses_the_device_generator_and_redraws_on_replay():
    q, v = torch.zeros(1, 64, 1, 8, device=DEVICE), torch.eye(64, device=DEVICE).view(1, 64, 1, 64)
    attend = partial(treadle.attention, q, q, v, dropout_p=0.5)
    torch.manual_seed(3)
    state, first = torch.get_rng_state(), attend()
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(3)
    assert torch.equal(attend(), first)

    (out,), replay = capture_graph(lambda: [attend()])
    replay()
    keep_mask = out != 0
    replay()
    assert 0.45 < (keep_mask == (out != 0)).float().mean() < 0.55


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_compiled_call_matches_eager(name):
    torch.compiler.reset()
    eager = Program(make_example(name)).to(DEVICE)
    compiled = torch.compile(eager.call.get_function(), fullgraph=True, backend="aot_eager")
    assert_fp32_close(Program(eager.call, compiled).evaluate(), eager.evaluate())


def test_context_parallel_attention_is_capturable(monkeypatch):
    """A world size of 1 still merges the rank's two chunks."""
    single_rank_dist = SimpleNamespace(
        get_rank=lambda _: 0, get_world_size=lambda _: 1, all_gather=lambda parts, x, group: parts[0].copy_(x)
    )
    monkeypatch.setattr("treadle._ring.dist", single_rank_dist)
    program = Program(make_attention_call([(70, 70)] * 2, causal=True, sinks=randn(4))).to(DEVICE)
    results, replay = capture_graph(Program(program.call, treadle.distributed.attention).evaluate)
    replay()
    assert_fp32_close(results, program.evaluate())


def test_autocast_sets_the_output_dtype():
    with torch.autocast(DEVICE, torch.bfloat16):
        assert Program(make_example("attention")).to(DEVICE).evaluate()[0].dtype == torch.bfloat16


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("is_global", [False, True])
def test_deterministic_gradients_have_the_same_bits(is_global, dim):
    qkv = [torch.randn(2, 3000, heads, dim, device=DEVICE).bfloat16().requires_grad_() for heads in (8, 2, 2)]
    out = treadle.flash_attn.flash_attn_func(*qkv, causal=True, deterministic=not is_global)
    torch.use_deterministic_algorithms(is_global)
    try:
        first, *repeats = (torch.autograd.grad(out, qkv, out, retain_graph=True) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    for gradients in repeats:
        for actual, expected in zip(gradients, first, strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("options", [{}, {"window": (300, 0)}, {"softcap": 20.0}], ids=str)
def test_accuracy_with_many_work_tiles_per_sm(options, deterministic, dim):
    """Pipeline races in a persistent kernel need more work tiles per SM than the operator tests launch."""
    q, k, v, dout = (torch.randn(5, 1500, heads, dim, device=DEVICE).bfloat16() for heads in (16, 8, 8, 16))

    def compute_results(attention, dtype, **extra_options):
        leaves = [x.to(dtype).detach().requires_grad_() for x in (q, k, v)]
        out = attention(*leaves, causal=True, **options, **extra_options)
        return out, *torch.autograd.grad(out, leaves, dout.to(dtype))

    results = compute_results(treadle.attention, torch.bfloat16, deterministic=deterministic)
    exact, unfused_results = (
        compute_results(reference.attention, dtype) for dtype in (torch.float64, torch.bfloat16)
    )
    for actual, expected, unfused in zip(results, exact, unfused_results, strict=True):
        assert compute_rms(actual - expected) <= 2 * compute_rms(unfused - expected)
        assert (actual - expected).abs().max() <= 2 * (unfused - expected).abs().max()


def test_workspace_uses_the_pytorch_allocator():
    q = torch.ones(1, 4096, 8, 128, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    out = treadle.attention(q, q, q)
    baseline_bytes = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(out, q, out)
    # dQ, dK and dV in bf16, and the fp32 accumulator of dQ.
    assert torch.cuda.max_memory_allocated() - baseline_bytes >= 5 * q.nbytes
    assert torch.cuda.memory_allocated() == baseline_bytes


def test_oversized_workspace_raises_out_of_memory_error():
    """The deterministic gradient of a broadcast bias needs an fp32 sum per query and key: 1 TiB here."""
    q = torch.ones(1, 1 << 19, 1, 8, device=DEVICE, dtype=torch.bfloat16)
    bias = torch.zeros(1 << 19, device=DEVICE, requires_grad=True)
    out = treadle.attention(q, q, q, window=(0, 0), bias=bias, deterministic=True)
    with pytest.raises(torch.OutOfMemoryError):
        out.sum().backward()


@pytest.mark.parametrize("name", [name for name in CATALOG if len(make_example(name, n=8).tensors) > 1])
def test_cpu_tensor_among_cuda_tensors_is_rejected(name):
    call = make_example(name)
    for cpu_label in call.tensors:
        mixed = call.map(lambda label, x, cpu_label=cpu_label: x if label == cpu_label else x.to(DEVICE))
        with pytest.raises(ValueError, match=r"is on (the CPU|CUDA device \d+), but .* is on"):
            mixed.run()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_call_runs_on_the_device_of_its_tensors():
    program = Program(make_example("attention"))
    second = program.to("cuda:1")
    assert_fp32_close(second.evaluate(), program.evaluate())
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="k is on CUDA device 0, but q is on CUDA device 1"):
        second.call.replace(k=second.call["k"].to("cuda:0")).run()


INVALID_CALLS = {
    "block_table": "treadle.attention(x, x, x, block_table=ints([[5]]), seqused_k=ints([4]))",
    "seqused": "treadle.attention(x, x, x, seqused_k=ints([9]))",
    "start": "treadle.append_kv(x, x.clone(), x.clone(), x.clone(), start=ints([1]))",
    "sizes": "treadle.grouped_bias_add_grad(x[0, :, 0], sizes=ints([3, 9]))",
}
SCRIPT_TEMPLATE = """
import torch, treadle
x, ints = torch.ones(1, 8, 1, 16, device="{device}"), lambda values: torch.tensor(values, device="{device}")
{call}
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("argument", INVALID_CALLS)
def test_invalid_index_triggers_a_device_side_assertion(argument):
    """Runs in a subprocess, since the assertion invalidates the CUDA context."""
    script = SCRIPT_TEMPLATE.format(device=DEVICE, call=INVALID_CALLS[argument])
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert child.returncode != 0
    assert "device-side assert" in child.stderr
    assert re.search(rf"Assertion .*{argument}", child.stdout + child.stderr)
