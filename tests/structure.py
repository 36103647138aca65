"""Checks of the code's structure, which `make lint` runs: `python -m tests.structure`.

- No modules import each other in a cycle, whether at the top, late or under `TYPE_CHECKING`.
- No package, and no test, uses a private name of another package.
- No two classes have one name, unless both are exported.
"""

import ast
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
STANDARD_LIBRARY = {"_asdict", "_fields", "_field_defaults", "_make", "_replace"}


def read_modules(root):
    """`{module name: (path, syntax tree)}` of the source and the tests."""
    modules = {}
    for folder, prefix in (("eventgraph", ()), ("tui", ("eventgraph",)), ("tests", ())):
        for path in sorted((root / folder).rglob("*.py")):
            parts = (*prefix, *path.relative_to(root).with_suffix("").parts)
            name = ".".join(parts).removesuffix(".__init__")
            modules[name] = path.relative_to(root), ast.parse(path.read_bytes())
    return modules


def package_of(module):
    return "tests" if module.startswith("tests") else ".".join(module.split(".")[:2])


def imports_of(tree, modules):
    """Each import, as the module that it loads and the name that it takes from it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node, alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield node, submodule if submodule in modules else node.module, alias.name


def cycles(modules):
    graph = {
        name: {module for _, module, _ in imports_of(tree, modules) if module in modules}
        for name, (_, tree) in modules.items()
        if package_of(name) != "tests"
    }
    while True:
        try:
            TopologicalSorter(graph).prepare()
            return
        except CycleError as error:
            cycle = error.args[1][::-1]
            yield f"{modules[cycle[0]][0]}: an import cycle: {' -> '.join(cycle)}"
            graph[cycle[0]].discard(cycle[1])


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in STANDARD_LIBRARY


def private_definitions(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def attribute_uses(tree):
    """Each attribute of something other than `self`, also where it is named in a string."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self" | "cls")):
                pass
            case ast.Attribute(_, name):
                yield node, name
            case ast.Call(function, arguments) if ast.unparse(function).endswith("attr"):
                texts = (each.value for each in arguments[:2] if isinstance(each, ast.Constant))
                yield from ((node, str(text).rpartition(".")[2]) for text in texts)


def private_uses(modules):
    owners = defaultdict(set)
    for module, (_, tree) in modules.items():
        for name in private_definitions(tree):
            owners[name].add(package_of(module))
    for module, (path, tree) in modules.items():
        package = package_of(module)
        for node, name in attribute_uses(tree):
            if is_private(name) and owners[name] - {"tests"} and package not in owners[name]:
                yield f"{path}:{node.lineno}: {name} is private to {min(owners[name])}"
        for node, source, name in imports_of(tree, modules):
            if is_private(name) and source in modules and package_of(source) != package:
                yield f"{path}:{node.lineno}: {name} is private to {package_of(source)}"


def namesakes(modules):
    homes, exported = defaultdict(list), defaultdict(int)
    for module, (path, tree) in modules.items():
        for node in tree.body if package_of(module) != "tests" else ():
            match node:
                case ast.ClassDef(name):
                    homes[name.lstrip("_")].append(str(path))
                case ast.Assign([ast.Name("__all__")], names) if module.count(".") < 2:
                    for name in ast.literal_eval(names):
                        exported[name] += 1
    for name, paths in homes.items():
        if len(paths) > max(exported[name], 1):
            yield f"{paths[0]}: the class name {name} is also in {', '.join(paths[1:])}"


def problems(root):
    modules = read_modules(root)
    return [*cycles(modules), *private_uses(modules), *namesakes(modules)]


if __name__ == "__main__":
    sys.exit("\n".join(problems(ROOT)) or None)
