import json
import sys

from harness import ROOT, run_program


def test_importing_the_package_only_registers_it(tmp_path):
    """The one change is the hook that waits for the registry of ``pytorch_lightning``."""
    output = run_program(sys.executable, ROOT / "tests" / "scripts" / "importing.py", cwd=tmp_path, warm=0)
    assert json.loads(output.splitlines()[-1]) == [["import hooks"], []]
