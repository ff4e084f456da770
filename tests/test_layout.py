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
