"""Pretending that a framework's next release has given one of its names another spelling."""

import contextlib
import sys
import types
from unittest import mock


@contextlib.contextmanager
def renamed(package, name):
    """Renames it in all loaded code of the package, which therefore goes on working."""
    new, seen = f"{name}_renamed", set()

    def in_constant(value):
        if isinstance(value, types.CodeType):
            return in_code(value)
        if isinstance(value, tuple):
            return tuple(map(in_constant, value))
        return new if isinstance(value, str) and value == name else value

    def in_code(code):
        fields = ("co_names", "co_varnames", "co_cellvars", "co_freevars", "co_consts")
        return code.replace(**{one: in_constant(getattr(code, one)) for one in fields})

    def is_ours(thing):
        return f"{getattr(thing, '__module__', '')}.".startswith(f"{package}.")

    def visit(thing):
        if id(thing) in seen:
            return
        seen.add(id(thing))
        inner = []
        if type(thing) is types.FunctionType:
            if is_ours(thing) and (code := in_code(thing.__code__)) != thing.__code__:
                undo.callback(setattr, thing, "__code__", thing.__code__)
                thing.__code__ = code
            for cell in thing.__closure__ or ():  # what a decorator has wrapped
                with contextlib.suppress(ValueError):
                    inner.append(cell.cell_contents)
        elif type(thing) is property:
            inner = [thing.fget, thing.fset]
        elif type(thing) in (staticmethod, classmethod):
            inner = [thing.__func__]
        elif issubclass(type(thing), type) and is_ours(thing):
            inner = list(vars(thing).values())
            if name in vars(thing):
                value = vars(thing)[name]
                undo.enter_context(mock.patch.object(thing, new, value, create=True))
                undo.callback(setattr, thing, name, value)
                delattr(thing, name)
        for one in inner:
            visit(one)

    with contextlib.ExitStack() as undo:
        for module_name, module in list(sys.modules.items()):
            if f"{module_name}.".startswith(f"{package}."):
                for value in list(vars(module).values()):
                    visit(value)
        yield
