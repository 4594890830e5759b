"""Only `_core/compat` uses other libraries' private names, so an upgrade has one place to check."""

import ast
import functools
import inspect
import re
from pathlib import Path

import pytest
import tensordict
import tensordict.nn
import torch

import torchrl_modules_ref

PACKAGE = Path(torchrl_modules_ref.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))
COMPAT = PACKAGE / "_core" / "compat"
PARTS = sorted({file.relative_to(PACKAGE).parts[0] for file in FILES})
# torch means these for subclasses, which may define them and call them on `self` or `super()`.
SUBCLASS_HOOKS = {"_apply", "_load_from_state_dict", "_save_to_state_dict", "_version"}
# Python documents these. A named tuple's have an underscore only to keep clear of its fields.
DOCUMENTED = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_exit"}
BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "__getattr__", "__setattr__"}


def is_private(name):
    return bool(re.fullmatch(r"_\w+", name)) and not re.fullmatch(r"__\w+__", name)


def names_defined_in(tree):
    """The functions, classes, variables and attributes of `self` that some code defines."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store())
                | ast.Subscript(
                    value=ast.Attribute(value=ast.Name(id="self"), attr="__dict__"),
                    slice=ast.Constant(value=name),
                    ctx=ast.Store(),
                )
                | ast.Call(
                    func=ast.Attribute(attr="register_buffer" | "register_parameter"),
                    args=[ast.Constant(value=name), *_],
                )
            ):
                yield name


@functools.cache
def our_names():
    trees = (ast.parse(file.read_text("utf-8")) for file in FILES)
    return {name for tree in trees for name in names_defined_in(tree)}


@functools.cache
def module_names():
    """The attributes of the modules that ours inherit from."""
    nn = tensordict.nn
    module = nn.TensorDictModule(torch.nn.Identity(), ["a"], ["b"])
    head = nn.ProbabilisticTensorDictModule(["b"], ["c"])
    modules = [module, head, nn.ProbabilisticTensorDictSequential(module, head)]
    return {name for each in modules for name in dir(each)}


@functools.cache
def container_names():
    """The attributes of tensordict's containers."""
    classes = [x for x in vars(tensordict).values() if inspect.isclass(x)]
    classes = [x for x in classes if issubclass(x, tensordict.TensorDictBase)]
    return {name for each in [*classes, tensordict.TensorDict()] for name in dir(each)}


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()", "type(self)")


def attributes_in(node):
    """The attributes that a node names, each with the expression that has it."""
    match node:
        case ast.Attribute(value=owner, attr=name):
            yield owner, name
        case ast.Call(func=ast.Name(id=call) | ast.Attribute(attr=call)) if call in BY_NAME:
            for index, argument in enumerate(node.args[:2]):
                if isinstance(argument, ast.Constant) and isinstance(argument.value, str):
                    yield node.args[0] if index else node.func.value, argument.value
        case ast.Subscript(
            value=ast.Attribute(value=owner, attr="__dict__")
            | ast.Call(func=ast.Name(id="vars"), args=[owner]),
            slice=ast.Constant(value=str(name)),
        ):
            yield owner, name


def imports_in(node):
    """The name that each import binds, and the path that it takes from another library."""
    if isinstance(node, ast.Import):
        found = [(x.asname or x.name.partition(".")[0], x.name) for x in node.names]
    elif isinstance(node, ast.ImportFrom) and not node.level:
        found = [(x.asname or x.name, f"{node.module}.{x.name}") for x in node.names]
    else:
        found = []
    return [(name, path) for name, path in found if path.partition(".")[0] != PACKAGE.name]


def paths_in(node):
    """The path into another library that a string spells, as for `mock.patch` or `import_module`."""
    text = node.value if isinstance(node, ast.Constant) else None
    is_path = isinstance(text, str) and re.fullmatch(r"[a-zA-Z]\w*(\.\w+)+", text)
    return [text] if is_path and text.partition(".")[0] != PACKAGE.name else []


def private_uses(source):
    """Lists the uses of other libraries' private names in some code, with their lines."""
    tree = ast.parse(source)
    ours = our_names() | set(names_defined_in(tree))
    imported = {name for node in ast.walk(tree) for name, _ in imports_in(node)}

    def is_foreign(owner, name):
        if is_self(owner):  # no class of ours inherits from a container
            return name not in SUBCLASS_HOOKS and (name not in ours or name in module_names())
        in_library = ast.unparse(owner).partition(".")[0] in imported
        return in_library or name not in ours or name in module_names() | container_names()

    found = []
    for node in ast.walk(tree):
        for path in [*(path for _, path in imports_in(node)), *paths_in(node)]:
            if any(map(is_private, path.split("."))):
                found.append((node.lineno, path))
        for owner, name in attributes_in(node):
            if is_private(name) and name not in DOCUMENTED and is_foreign(owner, name):
                found.append((node.lineno, f"{ast.unparse(owner)}.{name}"))
    return sorted(found)


@pytest.mark.parametrize("part", PARTS)
def test_only_compat_uses_other_libraries_private_names(part):
    files = [x for x in FILES if x.is_relative_to(PACKAGE / part) and not x.is_relative_to(COMPAT)]
    uses = [
        f"{file.relative_to(PACKAGE)}:{line}: {name}"
        for file in files
        for line, name in private_uses(file.read_text("utf-8"))
    ]
    assert files
    assert not uses, "Move these to _core/compat:\n" + "\n".join(uses)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import torch._dynamo", "torch._dynamo"),
        ("from torch.utils._pytree import tree_map", "torch.utils._pytree.tree_map"),
        ("from tensordict.utils import _zip_strict as pairs", "tensordict.utils._zip_strict"),
        ("import sys\ndef _getframe(): return sys._getframe()", "sys._getframe"),
        ("env._elapsed_steps_of_a_wrapper = 0", "env._elapsed_steps_of_a_wrapper"),
        ("mock.patch('ray._private.node')", "ray._private.node"),
        ("batch._tensordict", "batch._tensordict"),
        ("tensor._version", "tensor._version"),
        ("class A(Module):\n def f(self): self._modules = {}", "self._modules"),
        ("getattr(module, '_forward_hooks', None)", "module._forward_hooks"),
        ("super().__getattr__('_buffers')", "super()._buffers"),
        ("vars(module)['_parameters']", "module._parameters"),
        ("self.__dict__['_parameters']", "self._parameters"),
    ],
)
def test_a_planted_use_is_caught(source, name):
    assert private_uses(source) == [(source.count("\n") + 1, name)]


@pytest.mark.parametrize(
    "source",
    [
        "from __future__ import annotations",
        "from torchrl_modules_ref._core import files",
        "class A:\n def f(self, other): self._planted = other._planted",
        "class A(Module):\n def _apply(self, fn): return super()._apply(fn)",
        "row._replace(a=1).__class__",
    ],
)
def test_our_own_names_and_documented_ones_pass(source):
    assert private_uses(source) == []
