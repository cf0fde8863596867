"""Masking secrets in the files in which a checkpoint keeps its settings."""

import contextlib
import io
import json
import pickle
import pickletools
import posixpath
import re
import struct
import zipfile
from collections.abc import Iterator, Sequence

from trajstore import _secrets

_SETTINGS = re.compile(r"config|args|arguments|param|option|setting|trainer_state", re.IGNORECASE)
_YAML_ENTRY = re.compile(
    r"""^([ \t-]*["']?([\w.-]+)["']?:[ \t]+["']?)([^\s"'].*?)(["']?[ \t]*\r?)$""", re.MULTILINE
)
_YAML_CONSTANTS = {"null", "none", "~", "true", "false", "{}", "[]", "|", ">"}
_Code = tuple[pickletools.OpcodeInfo, object, int | None]
_TEXT_CODES = {"BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "UNICODE"}
_REMEMBER_CODES = {"BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"}
_RECALL_CODES = {"BINGET", "LONG_BINGET", "GET"}


def masked(name: str, data: bytes, found: set[str] | None = None) -> bytes:
    """Return a file's bytes with its secrets masked, and add their names to `found`.

    A file that has none, or is no file of settings, is returned as it is.
    """
    stem, suffix = posixpath.splitext(posixpath.basename(name))
    names: set[str] = set()
    if _SETTINGS.search(stem) and (mask := _MASKS.get(suffix.lower())):
        # It is kept whatever it holds, so one that cannot be parsed is no error.
        with contextlib.suppress(ValueError, LookupError, RecursionError, zipfile.BadZipFile):
            result = mask(data, names)
            if found is not None:
                found |= names
            return result if names else data
    return data


def masked_json(data: bytes) -> bytes:
    """Return JSON with its secrets masked."""
    return masked("settings.json", data)


def _of_json(data: bytes, found: set[str]) -> bytes:
    return (json.dumps(_secrets.masked(json.loads(data), found), indent=2) + "\n").encode()


def _of_yaml(data: bytes, found: set[str]) -> bytes:
    """Mask a YAML file's secrets line by line, since loading it would need the classes it names."""

    def mask(entry: re.Match[str]) -> str:
        start, name, value, end = entry.groups()
        shown = _secrets.masked_text(name, value)
        if shown == value or value.lower() in _YAML_CONSTANTS:
            return entry[0]
        found.add(name)
        needs_quotes = shown.startswith("*") and not start.endswith(("'", '"'))
        return start + (json.dumps(shown) if needs_quotes else shown) + end

    return _YAML_ENTRY.sub(mask, data.decode()).encode()


def _of_torch_file(data: bytes, found: set[str]) -> bytes:
    """Mask what `torch.save` wrote, such as Trainer's training_args.bin, or a plain pickle."""
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return _of_pickle(data, found)
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        if any(member.compress_type != zipfile.ZIP_STORED for member in old.infolist()):
            return data  # not PyTorch's, and it could unpack to any size
        for member in old.infolist():
            content, is_pickle = old.read(member), member.filename.endswith("/data.pkl")
            new.writestr(
                zipfile.ZipInfo(member.filename),
                _of_pickle(content, found) if is_pickle else content,
            )
    return result.getvalue()


def _of_pickle(data: bytes, found: set[str]) -> bytes:
    codes = list(pickletools.genops(data))
    starts = [start or 0 for _, _, start in codes]
    pieces = [data[a:b] for a, b in zip(starts, [*starts[1:], len(data)], strict=True)]
    for key_at, value_at in _entries_of_text(codes):
        name, value = str(codes[key_at][1]), str(codes[value_at][1])
        if (shown := _secrets.masked_text(name, value)) != value:
            found.add(name)
            encoded = shown.encode("utf-8", "surrogatepass")
            pieces[value_at] = pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded
    # A frame holds a length, which may have changed, and is optional.
    pairs = zip(codes, pieces, strict=True)
    return b"".join(piece for (code, _, _), piece in pairs if code.name != "FRAME")


def _entries_of_text(codes: Sequence[_Code]) -> Iterator[tuple[int, int]]:
    """Find the dict entries whose key and value are text, without running the pickle.

    Each is given by the positions of the two codes that spell those out.
    """
    stack: list[int | None] = []  # None stands for any other value
    marks: list[int] = []
    memory: dict[object, int | None] = {}
    for position, (code, argument, _) in enumerate(codes):
        if code.name in _TEXT_CODES:
            stack.append(position)
        elif code.name in _REMEMBER_CODES:
            memory[len(memory) if argument is None else argument] = stack[-1]
        elif code.name in _RECALL_CODES:
            stack.append(memory[argument])
        elif code.name == "MARK":
            marks.append(len(stack))
        else:
            needs = code.stack_before
            has_mark = pickletools.markobject in needs
            start = (
                marks.pop() - needs.index(pickletools.markobject)
                if has_mark
                else len(stack) - len(needs)
            )
            taken, stack[start:] = stack[start:], [None] * len(code.stack_after)
            if code.name in ("SETITEM", "SETITEMS"):  # the dict, then keys and values in turn
                entries = zip(taken[1::2], taken[2::2], strict=True)
                yield from ((k, v) for k, v in entries if k is not None and v is not None)


_MASKS = {".json": _of_json, ".yaml": _of_yaml, ".yml": _of_yaml}
_MASKS |= dict.fromkeys((".bin", ".pt", ".pth", ".pkl"), _of_torch_file)
