"""The rules that keep the package readable. import-linter checks the order of its imports."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import bothways
from bothways.methods.registry import built_in_methods

SOURCE, TESTS = Path(bothways.__file__).parent, Path(__file__).parent
MODULES = {
    path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(SOURCE.rglob("*.py"))
    if path.name != "__init__.py"
}
KINDS = {base for kind in built_in_methods() for base in kind.__mro__ if issubclass(base, bothways.Method)}
KINDS -= {bothways.Method}
PAPERS = sorted({f"methods/{kind.__module__.rpartition('.')[2]}.py" for kind in KINDS} - {"methods/base.py"})


def imported(tree):
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    return {name.name for node in statements if node.module.startswith("bothways") for name in node.names}


def branches_on_a_method(tree):
    """Whether it imports the class of a particular method, or compares a method's name with a literal."""
    literal = re.compile("|".join(repr(kind.name) for kind in built_in_methods()))
    comparisons = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Compare | ast.Match))
    return bool(imported(tree) & {kind.__name__ for kind in KINDS} - {"methods/base.py"}) or any(
        literal.search(text) and re.search(r"method|trained_by|\bname\b", text) for text in comparisons
    )


@pytest.mark.parametrize(
    "code",
    [
        "from bothways.methods.diffusion import Denoising",
        "run['method'] == 'causal'",
        "m.name in ('mlm', 'x')",
    ],
)
def test_a_branch_on_a_method_would_be_found(code):
    assert branches_on_a_method(ast.parse(code))


def test_nothing_outside_methods_asks_which_method_it_has():
    outside = {name: tree for name, tree in MODULES.items() if not name.startswith("methods/")}
    assert [name for name, tree in outside.items() if branches_on_a_method(tree)] == []


@pytest.mark.parametrize("paper", PAPERS)
def test_a_built_in_method_uses_only_what_a_plugin_can(paper):
    assert imported(MODULES[paper]) - set(bothways.__all__) == set()
    attributes = (node for node in ast.walk(MODULES[paper]) if isinstance(node, ast.Attribute))
    private = (node for node in attributes if re.match("_[^_]", node.attr))
    assert {ast.unparse(node.value) for node in private} <= {"self"}


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_each_test_file_in_a_package_is_named_after_a_module():
    files = (path for path in TESTS.glob("*/test_*.py") if path.parent.name != "stored")
    names = {f"{path.parent.name}/{path.name.removeprefix('test_')}" for path in files}
    modules = {
        re.sub(r"(_[a-z]+)?\.py", ".py", name) for name in names - MODULES.keys()
    }  # it may add a topic
    assert modules - MODULES.keys() == {"server/page.py"}  # the playground is JavaScript


def test_the_public_names_resolve():
    assert [getattr(bothways, name).__name__ for name in bothways.__all__] == bothways.__all__
