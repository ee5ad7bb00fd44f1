"""The C++ include graph is acyclic and follows the layering of the source directories."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[3]

# The direct dependencies of each directory. A file may include from their transitive closure.
DEPENDENCIES = {
    "ops": ["cpu", "cuda/kernels"],
    "cpu/kernels": ["cpu/tile", "cpu/weights"],
    "cpu/weights": ["cpu/compute"],
    "cpu/tile": ["cpu/gemm"],
    "cpu/compute": ["cpu/gemm"],
    "cpu/gemm": ["cpu/storage"],
    "cpu/storage": ["cpu/simd", "cpu"],
    "cpu/simd": ["core"],
    "cpu": ["core"],
    "cuda/kernels": ["cuda/hopper"],
    "cuda/hopper": ["cuda/tile"],
    "cuda/tile": ["cuda/ptx"],
    "cuda/ptx": ["core"],
    "core": ["treadle"],
    "treadle": [],
}

INCLUDES = {
    path.relative_to(source_root): [Path(name) for name in re.findall(r'#include "(.+)"', path.read_text())]
    for source_root in (ROOT / "src", ROOT / "include")
    for path in source_root.rglob("*")
    if path.suffix in {".h", ".cpp", ".cu"}
}


def find_allowed_directories(directory):
    return {directory}.union(*map(find_allowed_directories, DEPENDENCIES[directory]))


def test_includes_follow_the_layering():
    assert {str(file.parent) for file in INCLUDES} == DEPENDENCIES.keys()
    violations = [
        f"{file} includes {header}"
        for file, headers in INCLUDES.items()
        for header in headers
        if str(header.parent) not in find_allowed_directories(str(file.parent))
    ]
    assert not violations


def test_include_graph_is_acyclic():
    TopologicalSorter(INCLUDES).prepare()  # raises on a cycle
