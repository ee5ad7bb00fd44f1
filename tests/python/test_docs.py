"""The examples in the manual and the docstrings run, and the manual's signatures and links are current."""

import doctest
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import pytest
import torch

import treadle

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def find_code_blocks(page, language):
    return list(re.finditer(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE))


def save_tiny_model(directory):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained(directory)


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "python")])
def test_manual_examples_run(page, tmp_path, monkeypatch):
    """A page's code blocks run in order in one namespace. CUDA blocks are skipped without a GPU."""
    # A local directory with the model's name replaces the download.
    monkeypatch.chdir(tmp_path)
    for model in re.findall(r'from_pretrained\(\s*"(.+?)"', PAGES[page]):
        save_tiny_model(model)

    runnable = [
        block
        for block in find_code_blocks(page, "python")
        if torch.cuda.is_available() or '"cuda' not in block[1]
    ]
    if not runnable:
        pytest.skip("needs a GPU")
    namespace = {}
    for block in runnable:
        lines_above = "\n" * PAGES[page].count(
            "\n", 0, block.start(1)
        )  # preserves line numbers in tracebacks
        exec(compile(lines_above + block[1], page, "exec"), namespace)


def find_documented_signatures():
    for page in PAGES:
        for block in find_code_blocks(page, "text"):
            for name, parameters in re.findall(
                r"^(treadle\.[\w.]+|nsa\.\w+)\((.*?)\)$", block[1], re.S | re.M
            ):
                yield pytest.param(name, parameters, id=name)


@pytest.mark.parametrize(("name", "parameters"), list(find_documented_signatures()))
def test_documented_signature_matches_the_function(name, parameters):
    def describe_parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    actual = pkgutil.resolve_name(f"treadle.{name.removeprefix('treadle.')}")
    assert describe_parameters(eval(f"(lambda {parameters}: None)")) == describe_parameters(actual)


@pytest.mark.parametrize("page", PAGES)
def test_link_targets_exist(page):
    directory = ROOT if page == "README.md" else ROOT / "docs"
    prose = re.sub(r"^```.*?^```", "", PAGES[page], flags=re.MULTILINE | re.DOTALL)  # a C++ lambda has "]("
    for path, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", prose):
        target = directory / (path or page)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def find_public_objects():
    """Maps the name of each function and class in a public module's `__all__`, and of each method, to it."""
    module_names = [module.name for module in pkgutil.walk_packages(treadle.__path__, "treadle.")]
    names = {}  # by object, so that a re-exported one occurs once
    for module_name in ["treadle", *(name for name in module_names if "._" not in name)]:
        module = importlib.import_module(module_name)
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            if callable(value):
                names.setdefault(value, f"{module_name}.{name}")
            if inspect.isclass(value):
                for method_name, method in vars(value).items():
                    if inspect.isroutine(method) and not method_name.startswith("_"):
                        names.setdefault(method, f"{module_name}.{name}.{method_name}")
    return {name: value for value, name in names.items()}


PUBLIC_OBJECTS = find_public_objects()


def parse_docstring(name):
    namespace = {"torch": torch, "treadle": treadle}
    return doctest.DocTestParser().get_doctest(PUBLIC_OBJECTS[name].__doc__ or "", namespace, name, None, 0)


def test_every_public_name_has_an_example():
    assert {
        "treadle.cpu_path",
        "treadle.reference.nsa.compress",
        "treadle.nsa.Cache",
    } <= PUBLIC_OBJECTS.keys()
    assert [name for name in PUBLIC_OBJECTS if not parse_docstring(name).examples] == []


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_examples_run(name, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    report = []
    results = doctest.DocTestRunner(verbose=False).run(parse_docstring(name), out=report.append)
    assert results.failed == 0, "".join(report)
