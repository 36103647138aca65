"""Checks of the code's structure, which `make lint` runs: `python -m tests.structure`.

- No modules import each other in a cycle, whether at the top, late or under `TYPE_CHECKING`.
- No package, and no test, uses a private name of another package. Where two packages define the
  name, the receiver's annotation or constructor decides whose it is; without one, it passes.
- No two classes have one name, unless both are exported.
"""

import ast
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
STANDARD_LIBRARY = {"_asdict", "_fields", "_field_defaults", "_make", "_replace"}
UNTELLING_TYPES = "typing.Any", "typing.Self", "typing.cast"
BY_STRING = "getattr", "hasattr", "setattr", "delattr", "patch", "patch.object"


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


def definitions(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def attribute_uses(scope):
    """Each attribute with its receiver's source text, also where it is named in a string."""
    for node in ast.walk(scope):
        match node:
            case ast.Attribute(receiver, name):
                yield node, ast.unparse(receiver), name
            case ast.Call(function, [first, *rest]) if ast.unparse(function).endswith(BY_STRING):
                match first, rest:
                    case ast.Constant(str(target)), _:
                        yield node, *target.rpartition(".")[::2]
                    case _, [ast.Constant(str(name)), *_]:
                        yield node, ast.unparse(first), name


def plain_types(scope):
    """`{variable: class name}`, where an annotation or a constructor call says so."""
    types = {}

    def assign(target, value):
        match target, value:
            case ast.Tuple(targets), ast.Tuple(values):
                for pair in zip(targets, values, strict=False):
                    assign(*pair)
            case _, ast.Call(ast.Name(name)) if name[0].isupper():
                types[ast.unparse(target)] = name
            case _, ast.Name(name) if name in types:
                types[ast.unparse(target)] = types[name]

    for node in ast.walk(scope):
        match node:
            case ast.arg(name, hint) | ast.AnnAssign(ast.Name(name), hint) if hint:
                types[name] = ast.unparse(hint).strip("'").removesuffix(" | None").split("[")[0]
    for node in ast.walk(scope):
        match node:
            case ast.Assign([target], value) | ast.withitem(value, target) if target:
                assign(target, value)
    return types


def typed_uses(tree):
    """Like `attribute_uses`, for private names, with the receiver's class or maker where plain."""
    for statement in tree.body:
        is_class = isinstance(statement, ast.ClassDef)
        fields = {k: v for k, v in plain_types(statement).items() if k.startswith("self.")}
        for scope in statement.body if is_class else [statement]:
            types = fields | plain_types(scope)
            for node, receiver, name in attribute_uses(scope):
                if is_private(name) and receiver not in ("self", "cls"):
                    maker = receiver.partition("(")[0] if receiver.endswith(")") else receiver
                    yield node, types.get(receiver, maker), name


def imported_names(tree):
    """`{name: the dotted path of what it stands for}`."""
    return {
        alias.asname or alias.name: ".".join(
            filter(None, [getattr(node, "module", ""), alias.name])
        )
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }


def private_uses(modules):
    definers = defaultdict(set)
    for module, (_, tree) in modules.items():
        for name in definitions(tree):
            definers[name].add(package_of(module))

    def owners(origin, name):
        """The packages that `name` may belong to, if its receiver was imported from `origin`."""
        if origin in modules:
            return {package_of(origin)}
        if origin and not origin.startswith(("eventgraph.", "tests.", *UNTELLING_TYPES)):
            return set()  # Another library's, such as `os._exit`.
        return definers[name] & definers[origin.rpartition(".")[2]] or definers[name]

    for module, (path, tree) in modules.items():
        package, origins = (
            package_of(module),
            {name: name for name in modules} | imported_names(tree),
        )
        uses = [
            (node, owners(origins.get(receiver, ""), name), name)
            for node, receiver, name in typed_uses(tree)
        ]
        for node, source, name in imports_of(tree, modules):
            if is_private(name) and source in modules:
                uses.append((node, {package_of(source)}, name))
        for node, packages, name in uses:
            if package not in packages and (others := sorted(packages - {"tests"})):
                yield f"{path}:{node.lineno}: {name} is private to {' or '.join(others)}"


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
