"""Makes docs/reference.md from the public docstrings: python -m tests.support.reference"""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

from tests.support.interface import MADE_BY_USERS

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
MODULES = ["", ".plot", ".lightning", ".transformers", ".ray", ".errors"]
# Users get objects of these classes from a call, and never import them.
RETURNED = {
    "_checkpoints.importing.adding": ["ImportReport"],
    "_tools.converting": ["ConvertReport"],
    "_tools.recovering": ["RecoverReport"],
    "_tools.verifying": ["VerifyReport", "Damage"],
    "trajectory.compare.comparing": ["RunSummary"],
    "_history.groups": ["Groups", "GroupInfo"],
    "trajectory.handle": ["Handle", "Record"],
}
INTRODUCTION = """\
# Reference

This page lists every public class and function. It is made from their docstrings by
`python -m tests.support.reference`, so change those and not the page.

The examples take these as given:

| Name | What it is |
|---|---|
| `trajstore`, `np`, `tf` | The imported trajstore, NumPy and TensorFlow |
| `model`, `x`, `y` | A compiled Keras model with a layer named `dense`, and its training data |
| `run` | `trajstore.Trajectory("run.tar")`, a run of that model with a `loss` and a `val_loss` |
| `sweep.tar` | An archive with two such runs, in the groups `fold1` and `fold2` |
| `checkpoints/` | A folder of checkpoint files |

`Logger` and `GTARLogger` are also in `trajstore.callbacks`, and `Trajectory` and `all_layers` in
`trajstore.trajectory`."""
_HEADING = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", re.MULTILINE)


def chapters():
    """Yield each chapter's title and introduction, and its objects by name."""
    for module in (importlib.import_module(f"trajstore{name}") for name in MODULES):
        names = getattr(module, "__all__", None) or [n for n in vars(module) if n[0] != "_"]
        objects = {f"{module.__name__}.{name}": getattr(module, name) for name in names}
        yield module.__name__, inspect.getdoc(module).split("\n\n")[0], objects
    returned = {
        name: getattr(importlib.import_module(f"trajstore.{module}"), name)
        for module, names in RETURNED.items()
        for name in names
    }
    yield "Returned objects", "You get these from the calls above, and never import them.", returned


def is_error(thing):
    return isinstance(thing, type) and issubclass(thing, BaseException)


def members(thing):
    """Return a class's methods and properties by name.

    Hooks and flags that only a trainer uses are left out, and so is what `Frames` already shows.
    """
    if not isinstance(thing, type) or is_error(thing):
        return {}
    ours = [base for base in thing.__mro__ if base.__module__.startswith("trajstore")]
    others = [base for base in thing.__mro__[1:] if base not in ours or base.__name__ == "Frames"]
    inherited = {"async_safe", *(name for base in others for name in vars(base))}
    names = sorted({name for base in ours for name in vars(base) if name[0] != "_"} - inherited)
    every = {name: inspect.getattr_static(thing, name) for name in names}
    return {n: m for n, m in every.items() if inspect.isfunction(m) or isinstance(m, property)}


def signature(thing):
    """Return the signature without `self` or annotations, or None if users do not call it."""
    is_made = isinstance(thing, type) and thing.__name__.endswith(MADE_BY_USERS)
    if not (is_made or inspect.isfunction(thing)):
        return None
    parameters = inspect.signature(thing).parameters.values()
    return inspect.Signature(
        [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    )


def sections(thing):
    """Return the sections of a docstring by heading, with the opening text under ""."""
    opening, *rest = _HEADING.split(inspect.getdoc(thing) or "")
    texts = {"": opening.strip()}
    for heading, text in zip(rest[::2], rest[1::2], strict=True):
        texts[heading] = f"{texts.get(heading, '')}\n{textwrap.dedent(text).strip()}".strip()
    return texts


def entries(section):
    """Return the `name: text` entries of an Args or Attributes section as a dict."""
    lines = re.sub(r"\n +", " ", section).splitlines()
    return dict(line.lstrip("*").split(": ", 1) for line in lines if line)


def _wrapped(text, indent):
    return textwrap.fill(
        text, 100, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _blocks(name, thing, level):
    yield f"{'#' * level} `{name}`"
    if (call := signature(thing)) is not None:
        yield f"```text\n{_wrapped(f'{name}{call}', '    ')}\n```"
    if is_error(thing):
        yield f"Inherits {' and '.join(f'`{base.__name__}`' for base in thing.__bases__)}."
    for heading, text in sections(thing).items():
        if heading == "Example":
            yield f"```python\n{text}\n```"
        elif heading in ("Args", "Attributes"):
            yield "Arguments:" if heading == "Args" else "Attributes:"
            yield "\n".join(_wrapped(f"- `{k}`: {v}", "  ") for k, v in entries(text).items())
        else:
            yield _wrapped(f"{heading}: {text}", "") if heading else text
    for member_name, member in members(thing).items():
        yield from _blocks(f"{name.rpartition('.')[2]}.{member_name}", member, level + 1)


def _link(name, anchors):
    """Link to a heading. `Diff` and `diff` have the same anchor, so the second gets a number."""
    anchor = name.lower().replace(".", "")
    anchors.append(f"{anchor}-1" if anchor in anchors else anchor)
    return f"[`{name.rpartition('.')[2]}`](#{anchors[-1]})"


def page():
    contents, blocks, anchors = [], [], []
    for title, introduction, objects in chapters():
        links = [_link(name, anchors) for name in objects]
        contents.append(_wrapped(f"- **{title}**: {', '.join(links)}", "  "))
        blocks += [f"## {title}", introduction]
        blocks += [block for name, thing in objects.items() for block in _blocks(name, thing, 3)]
    return "\n\n".join(filter(None, [INTRODUCTION, "\n".join(contents), *blocks])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
