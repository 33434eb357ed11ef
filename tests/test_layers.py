"""Which folder may import which."""

import ast
import re
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "specc.runtime": [],
    "specc.ir": ["specc.runtime.artifact"],
    "specc.passes": ["specc.ir", "specc.runtime.artifact"],
    "specc.frontend": ["specc.ir", "specc.passes", "specc.cache", "specc.runtime"],
    "specc.codegen": ["specc.ir", "specc.cache", "specc.runtime.artifact"],
}


def imports(source, package):
    """Every name that the source imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def forbidden(names, layer):
    def within(name, packages):
        return any(f"{name}.".startswith(f"{package}.") for package in packages)

    return [
        name for name in names if within(name, ["specc"]) and not within(name, [layer, *MAY_IMPORT[layer]])
    ]


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_what_lies_below_it(layer):
    files = list(ROOT.joinpath(*layer.split(".")).rglob("*.py"))
    assert files
    found = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in files
        for name in forbidden(imports(path.read_text(), ".".join(path.relative_to(ROOT).parent.parts)), layer)
    ]
    assert found == []


def test_the_check_sees_late_and_relative_imports():
    source = (
        "import torch, specc.ir.ops\ndef late():\n    from ..runtime import engine\n    from . import driver"
    )
    assert forbidden(imports(source, "specc.passes"), "specc.passes") == ["specc.runtime.engine"]


def test_the_api_and_the_command_line_import_no_compiler():
    program = (
        "import sys, specc.cli, specc.runtime.server.replicas;"
        " print({'torch', 'transformers', 'tvm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_no_two_classes_share_a_name():
    files = [
        path for folder in ("specc", "passes", "codegen", "runtime") for path in (ROOT / folder).rglob("*.py")
    ]
    texts = (path.read_text() for path in {each.resolve() for each in files})
    names = Counter(name for text in texts for name in re.findall(r"^class (\w+)", text, re.MULTILINE))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
