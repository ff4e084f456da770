import ast
import re

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    ("package", "others"),
    [("anomaly_jax", "rdcfa_jax|cman_jax"), ("rdcfa_jax", "cman_jax"), ("cman_jax", "rdcfa_jax")],
)
def test_imports_run_one_way_and_never_to_another_framework(package, others):
    banned = re.compile(rf"^\s*(from|import) ({others}|torch|tensorflow)\b", re.MULTILINE)
    files = list((ROOT / package).rglob("*.py"))
    assert files and not [path for path in files if banned.search(path.read_text(encoding="utf-8"))]


LAYERS = [
    {"errors", "allocator"},
    {"config", "system"},
    {"parallel"},
    {"ops", "search"},
    {"backbones", "data"},
    {"models"},
    {"report"},
    {"evaluation"},
    {"training"},
    {"export", "station"},
    {"cli"},
    {"experiments"},
]


def imports_in(path):
    """The modules that a file imports, also inside its functions."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_those_below_it():
    heights, wrong = {name: height for height, names in enumerate(LAYERS) for name in names}, []
    for path in set((ROOT / "anomaly_jax").rglob("*.py")) - {ROOT / "anomaly_jax/__init__.py"}:
        own = path.relative_to(ROOT).with_suffix("").parts[1]
        used = {name.split(".")[1] for name in imports_in(path) if name.startswith("anomaly_jax.")}
        wrong += [(path.name, other) for other in used if heights[other] > heights[own]]
    assert not wrong


def test_the_shared_package_does_not_name_the_methods():
    names = re.compile(r"rdcfa_jax|cman|rd-cfa|\bdensity|gaussian_auroc|nearest_neighbour_", re.IGNORECASE)
    assert not [x.name for x in (ROOT / "anomaly_jax").rglob("*.py") if names.search(x.read_text("utf-8"))]
