"""Imports point one way."""

import ast

import pytest
from harness import ROOT

PACKAGE = ROOT / "lightning_distrain"
# Each may import itself and those after it. The modules at the top level count as `config`, but for the plainest.
LAYERS = ["app", "strategies", "training", "telemetry", "sync", "comm", "cluster", "config", "compression", "plain"]
PLAIN = ("errors", "log", "parsing", "patching")
MAY_IMPORT_LIGHTNING = ("app/", "strategies/", "cluster/environment.py")


def layer(name):
    return LAYERS.index("plain" if name in PLAIN else name if name in LAYERS else "config")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + each.name).split(".") for each in node.names)


@pytest.mark.parametrize(
    "top", sorted(each.name for each in PACKAGE.iterdir() if each.name[0] != "_" and each.stem != "py")
)
def test_no_import_points_up(top):
    for path in (PACKAGE / top).rglob("*.py") if (PACKAGE / top).is_dir() else [PACKAGE / top]:
        name = path.relative_to(PACKAGE).as_posix()
        for package, *inside in imports(path):
            if package == "lightning_distrain":
                assert layer(inside[0]) >= layer(top.removesuffix(".py")), f"{name} imports {'.'.join(inside)}"
            assert package not in ("lightning", "pytorch_lightning") or name.startswith(MAY_IMPORT_LIGHTNING), name
