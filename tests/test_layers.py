"""Imports point one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["validate", "integrations", "optim", "diagnostics", "linalg", "curvature"]
LAYERS += ["sampling", "arguments", "reference", "lrsfn_kernels"]
SOURCES = [*(ROOT / "python/lrsfn").rglob("*.py"), *(ROOT / "lrsfn_kernels").rglob("*.py")]
SOURCES.remove(ROOT / "python/lrsfn/__init__.py")


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *inner in ((prefix + alias.name).split(".") for alias in node.names):
                if package in ("lrsfn", "lrsfn_kernels", "bench", "tests"):
                    yield inner[0] if package == "lrsfn" and inner else package


@pytest.mark.parametrize("path", sorted(SOURCES), ids=lambda path: str(path.relative_to(ROOT)))
def test_a_module_imports_only_from_its_own_layer_and_below(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    layer = parts[2] if parts[0] == "python" else parts[0]
    allowed = [] if layer == "reference" else LAYERS[LAYERS.index(layer) :]
    assert set(imported_layers(path)) <= set(allowed)
