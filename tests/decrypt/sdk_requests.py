"""Walks the request types of the vendors' SDKs, and builds a small request for each field that it finds."""

import ast
import inspect
import pkgutil
import re
import sys
import types
from collections import abc
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any, ForwardRef, Literal, Union, get_args, get_origin, get_overloads

from typing_extensions import get_type_hints, is_typeddict

# Stands for the field's value in `Place.document`.
HOLE = object()
# These hold an SDK's own settings, which are no part of a request's body.
_NOT_SENT = ("http_options", "extra_headers", "extra_query", "extra_body", "timeout", "return")


@dataclass(frozen=True)
class Place:
    """One field, in one kind of object that a request can hold."""

    # The keys from the top of the request. An object's `type` follows its key in brackets.
    path: tuple[str, ...]
    # The field's description in the SDK.
    description: str
    # `str`, `dict` for an object with keys of the caller's choice, or the TypedDict that the field holds.
    holds: type
    document: Any

    def request(self, value):
        def filled(part):
            if isinstance(part, dict):
                return {key: filled(member) for key, member in part.items()}
            if isinstance(part, list):
                return [filled(item) for item in part]
            return value if part is HOLE else part

        return filled(self.document)

    @property
    def key(self):
        return self.path[-1].partition("[")[0]

    def __str__(self):
        return ".".join(self.path)


@cache
def fields(kind):
    return get_type_hints(kind)


def type_names(kind):
    """The values that an object's `type` can have."""
    return [name for each in _choices(fields(kind).get("type"), kind) for name in _literals(each)]


def _literals(hint):
    return get_args(hint) if get_origin(hint) is Literal else ()


@cache
def _descriptions(module):
    """The strings that follow the fields of a module's classes. Python does not keep them."""
    return {
        (node.name, field.target.id): text.value.value
        for node in ast.parse(inspect.getsource(sys.modules[module])).body
        if isinstance(node, ast.ClassDef)
        for field, text in pairwise(node.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _description(kind, key):
    if inspect.isfunction(kind):
        text = "".join(each.__doc__ or "" for each in (kind, *get_overloads(kind)))
        found = re.search(rf"\n( +){key}:(.*?)\n\1\w+:", text, re.DOTALL)
        return found[2] if found else ""
    own = _descriptions(kind.__module__).get((kind.__name__, key), "")
    bases = filter(is_typeddict, getattr(kind, "__orig_bases__", ()))
    return own or "".join(_description(base, key) for base in bases)


def _choices(hint, owner):
    """The members of a union, with aliases resolved."""
    if isinstance(hint, ForwardRef | str):
        name = getattr(hint, "__forward_arg__", hint)
        yield from _choices(eval(name, vars(sys.modules[owner.__module__])), owner)
    elif hasattr(hint, "__value__"):
        yield from _choices(hint.__value__, hint)
    elif hasattr(hint, "__metadata__"):
        yield from _choices(hint.__origin__, owner)
    elif get_origin(hint) in (Union, types.UnionType):
        for member in get_args(hint):
            yield from _choices(member, owner)
    else:
        yield hint


def _values(hint, owner, wrap):
    """Each type that a field can hold, with a function that puts such a value into the request."""
    for choice in _choices(hint, owner):
        origin, arguments = get_origin(choice), get_args(choice)
        if choice is str or (is_typeddict(choice) and fields(choice)):
            yield choice, wrap
        elif choice in (object, Any, dict) or is_typeddict(choice):
            yield dict, wrap
        elif origin in (dict, abc.Mapping):
            if arguments[1] in (object, Any):
                yield dict, wrap
            else:
                yield from _values(arguments[1], owner, lambda value: wrap({"any_name": value}))
        elif arguments and origin not in (Literal, tuple, abc.Callable):
            yield from _values(arguments[0], owner, lambda value: wrap([value]))


def places(roots):
    """A type is entered once for each key and type that hold it, since the reader looks no further up."""
    entered = set()
    waiting = [(root, (), lambda value: value) for root in roots]
    for kind, path, wrap in waiting:
        known = {"type": type_names(kind)[0]} if type_names(kind) else {}
        for key, hint in fields(kind).items():
            if key in _NOT_SENT:
                continue

            def within(value, key=key, known=known, wrap=wrap):
                return wrap(known | {key: value})

            for holds, put in _values(hint, kind, within):
                names = type_names(holds)[:1] if is_typeddict(holds) else []
                step = (*path, key + "".join(f"[{name}]" for name in names))
                yield Place(step, _description(kind, key), holds, put(HOLE))
                if is_typeddict(holds) and (holds, step[-2:]) not in entered:
                    entered.add((holds, step[-2:]))
                    waiting.append((holds, step, put))


@dataclass(frozen=True)
class Endpoint:
    """A call of an SDK that writes."""

    sdk: str
    # With `ID` for each variable part.
    path: str
    # A TypedDict, or a method whose keyword arguments are the fields.
    takes: Any = None


def _path(template):
    return re.sub(r"\{\w+\}", "ID", template.replace("{api_version}", "v1beta")).partition("?")[0]


def _methods(module):
    """The methods of a module's synchronous classes, each with its source."""
    lines = inspect.getsource(module).splitlines()
    for node in ast.parse("\n".join(lines)).body:
        if isinstance(node, ast.ClassDef):
            for method in (each for each in node.body if isinstance(each, ast.FunctionDef)):
                source = "\n".join(lines[method.lineno - 1 : method.end_lineno])
                yield vars(getattr(module, node.name)).get(method.name), source


def _modules(package):
    found = pkgutil.walk_packages(import_module(package).__path__, f"{package}.")
    return [import_module(module.name) for module in found]


def _rest_endpoints(sdk, prefix):
    for module in _modules(f"{sdk}.resources"):
        for method, source in _methods(module):
            for path in re.findall(r'self\._(?:post|put|patch)\(\s*(?:path_template\(\s*)?"([^"]+)', source):
                yield Endpoint(sdk, prefix + _path(path), method)


def _gemini_endpoints():
    """The SDK has two generations of code. The older one converts its types before it sends them."""
    for module in _shallow_modules("google.genai._gaos"):
        for method, source in _methods(module):
            if call := re.search(r'method="(?:POST|PUT|PATCH)",\s*path="([^"]+)', source):
                body = re.search(r'"json",\s*(?:Optional\[)?(\w+\.\w+)', source)
                for takes in _choices(f"{body[1]}Param", method) if body else [None]:
                    yield Endpoint("gemini", _path(call[1]), takes)
    for module in _shallow_modules("google.genai"):
        for _, source in _methods(module):
            request = re.search(r"types\.(_\w+Parameters\w*)\(", source)
            if request and re.search(r"request(?:_streamed)?\(\s*'(?:post|put|patch)'", source):
                for path in re.findall(r"(?:path|endpoint_url) = '([^']+)", source):
                    path = path.replace("{model}", "models/ID").replace(
                        "{parent}", "projects/ID/locations/ID"
                    )
                    path = f"/{path}" if path.startswith("upload/") else f"/v1beta/{path}"
                    yield Endpoint(
                        "gemini",
                        _path(path.replace("{{api_version}}", "v1beta")),
                        getattr(module.types, f"{request[1]}Dict"),
                    )


def _shallow_modules(package):
    """Without those that need a library which is not installed."""
    for module in pkgutil.iter_modules(import_module(package).__path__, f"{package}."):
        if not module.ispkg and not re.search(r"\._\w+$|tokenizer", module.name):
            yield import_module(module.name)


@cache
def endpoints():
    return [*_rest_endpoints("anthropic", ""), *_rest_endpoints("openai", "/v1"), *_gemini_endpoints()]


def renamed_gemini_fields():
    """The paths to which the Gemini SDK moves a request's settings before it sends them."""
    return {
        tuple(re.findall(r"'(\w+)", path))
        for module in ("batches", "caches", "models")
        for path in re.findall(
            r"setv\(\s*parent_object,\s*\[(.*?)\],",
            inspect.getsource(import_module(f"google.genai.{module}")),
        )
    }
