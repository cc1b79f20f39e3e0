"""Imports point down, and no files import each other in a circle. Those under ``TYPE_CHECKING`` count too."""

import ast
from graphlib import TopologicalSorter

import pytest
from harness import ROOT

PACKAGE = ROOT / "lightning_distrain"
LAYERS = (
    "app frontends engine recovery replica model_parallel local_sgd gradients data checkpoint telemetry averaging "
    "launch rng comm membership tunnel config compression"
)
"""Each folder may import those after it. All may import the single files at the top."""
ORDER = LAYERS.split()
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for name in (f"{node.module}.{each.name}" for each in node.names):
                yield name if name in FILES else node.module


IMPORTS = {module: set(imports(path)) for module, path in FILES.items()}


def layer(module):
    """The package's own ``__init__`` is above all, and the other files at its top are below all."""
    if module == PACKAGE.name:
        return -1
    folder = module.split(".")[1]
    return ORDER.index(folder) if (PACKAGE / folder).is_dir() else len(ORDER)


def test_no_import_points_up():
    pairs = ((module, each) for module, own in IMPORTS.items() for each in own & FILES.keys())
    assert [(module, each) for module, each in pairs if layer(each) < layer(module)] == []


def test_no_files_import_each_other_in_a_circle():
    order = TopologicalSorter({module: own & FILES.keys() for module, own in IMPORTS.items()}).static_order()
    assert set(order) == set(FILES)


@pytest.mark.parametrize("library", ["lightning", "pytorch_lightning"])
def test_only_the_app_and_its_front_end_import_lightning(library):
    users = {module for module, own in IMPORTS.items() if any(each.split(".")[0] == library for each in own)}
    allowed = ("lightning_distrain.app.", "lightning_distrain.frontends.lightning.")
    assert [module for module in users if not module.startswith(allowed)] == []


def test_no_test_imports_another_tests_file():
    found = [(path, each) for path in (ROOT / "tests").rglob("*.py") for each in imports(path) if each[:5] == "test_"]
    assert found == []
