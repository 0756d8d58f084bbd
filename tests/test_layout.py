import ast
import subprocess
import sys

import pytest

from tests.helpers import ROOT

LAYERS = [
    "errors",
    "dsp",
    "solvers",
    "dictionaries",
    "pulses",
    "mixtures",
    "methods",
    "scenes",
    "pipeline",
    "api",
    "io",
    "reporting",
    "batch",
    "cli",
]
MODULES = sorted(
    path.relative_to(ROOT) for path in (ROOT / "sepkit").rglob("*.py") if path != ROOT / "sepkit/__init__.py"
)


def imported_layers(path):
    """But for the lazy imports by which the API opens a file when it is handed a path."""
    tree = ast.parse((ROOT / path).read_text("utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and not (node.is_lazy and path.name == "api.py"):
            names = [f"{getattr(node, 'module', '')}.{x.name}".strip(".").split(".") for x in node.names]
            yield from (x[1] for x in names if x[0] == "sepkit" and x[1] != "__version__")


def test_imports_point_one_way():
    for path in MODULES:
        allowed = LAYERS[: LAYERS.index(path.parts[1].removesuffix(".py")) + 1]
        assert set(imported_layers(path)) <= set(allowed), path


def test_the_protocol_knows_nothing_of_pulses():
    assert "pulses" not in set(imported_layers((ROOT / "sepkit/methods/protocol.py").relative_to(ROOT)))


@pytest.mark.parametrize(
    "folder", sorted({path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/**/test_*.py")}), ids=str
)
def test_the_tests_mirror_the_package(folder):
    assert (ROOT / "sepkit" / folder).is_dir()


def test_importing_the_numerics_makes_no_tensor_and_loads_no_hydra_tensorboard_codec_or_compiler():
    code = """
import sys, torch
class Watch(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert not isinstance(result, torch.Tensor), function
        return result
with Watch():
    import sepkit, sepkit.solvers
print({"hydra", "tensorboard", "soundfile", "av", "numba"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
