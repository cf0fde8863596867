"""Keeping passwords, tokens and signatures out of what is stored and shown."""

import argparse
import copy
import re
import types
from typing import Any, TypeVar

T = TypeVar("T")
MASK = "***"

# A password may hold "@" or "/". But "host:80/run.tar@5" and "bucket/run.tar@5" name a frame.
_USER = r"(?:[^\s/:@\[]*:(?![0-9]+/)[^\s@]{0,999}@(?:[^\s/?]*@)?|[^\s/?]*@)"
# A Path drops one slash of a URL.
_SCHEME = r"(?:[A-Za-z0-9]://|\b(?:https?|s?ftp|s3|gc?s|az|abfss?|hdfs|smb|ssh):/(?!/))"
_URL = re.compile(rf"({_SCHEME})({_USER})?([^\s?]*)(\?\S*)?")
_PUNCTUATION = "'\":,.;)]"
_PARAMETER = re.compile(r"([?&])([\w.-]{1,80})=([^&\s'\"]+)")
_SIGNING_WORDS = {"signature", "sig", "key"}

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORDS = {"password", "passwd", "passphrase", "secret", "secrets", "apikey"}
_SECRET_WORDS |= {"credential", "credentials", "authorization", "auth", "webhook", "apitoken"}
_SECRET_ENDINGS = {("", "token"), ("connection", "string"), ("db", "pwd")}
# A key or a token is a secret for certain if one of these words comes right before it.
_ISSUERS = {"api", "access", "secret", "private", "auth", "account", "license", "signing"}
_ISSUERS |= {"encryption", "bearer", "refresh", "session", "security", "sas", "hf", "hub"}
_ISSUERS |= {"huggingface", "wandb", "comet", "neptune", "mlflow", "openai", "anthropic", "github"}
# Tokens of a vocabulary.
_VOCABULARY = {"pad", "padding", "bos", "eos", "eot", "eod", "sos", "unk", "unknown", "oov", "sep"}
_VOCABULARY |= {"cls", "mask", "start", "end", "stop", "special", "blank", "delimiter", "space"}
_VOCABULARY |= {"image", "video", "audio", "placeholder", "initializer", "class", "instance"}
_VOCABULARY |= {"prefix", "suffix", "trigger", "target", "first", "last", "next", "per", "lang"}
_BRACKETED = re.compile(r"\s*(<.*>|\[.*\])\s*", re.DOTALL)
_SHORTEST_UNKNOWN_TOKEN = 6
# These are secrets under any name, as in a command line that was stored whole.
_KNOWN_SHAPES = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|sk-(?:proj-|ant-)[\w-]{30,}"
    r"|sk-[A-Za-z0-9]{32,}|xox[abp]-[\w-]{20,})"
)
_OPTION = re.compile(r"(--[\w-]{1,80})([= ])(?!--)([^\s'\"]+)")


def without_credentials(text: str) -> str:
    """Return the text with each URL in it lacking its user, its password and its query."""

    def shorten(url: re.Match[str]) -> str:
        query = url[4] or ""
        return url[1] + url[3] + query[len(query.rstrip(_PUNCTUATION)) :]

    return _URL.sub(shorten, text)


def masked(value: T, found: set[str] | None = None) -> T:
    """Return hyperparameters with each secret's value masked, and add those names to `found`.

    Dicts, lists and namespaces are searched. One without a secret is returned itself, uncopied.
    """
    result: T = _masked(value, "", set() if found is None else found)
    return result


def _masked(value: Any, name: str, found: set[str]) -> Any:
    if isinstance(value, str):
        if (shown := masked_text(name, value)) == value:
            return value
        found.add(name)
        return shown
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        entries = _masked(vars(value), name, found)
        return value if entries is vars(value) else type(value)(**entries)
    if isinstance(value, dict):
        return _masked_dict(value, name, found)
    if type(value) in (list, tuple):
        # In a command line's words, an option names the value after it.
        names = (one if _is_option(one) else name for one in (name, *value))
        items = [_masked(item, own, found) for item, own in zip(value, names, strict=False)]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else type(value)(items)
    return value


def _masked_dict(entries: dict[Any, Any], name: str, found: set[str]) -> dict[Any, Any]:
    result = entries
    for key, item in entries.items():
        own = str(key)
        if own.lower() in ("key", "value"):  # {"wandb": {"key": ...}}
            own = f"{name}.{own}" if own.lower() == "key" else name
        if (new := _masked(item, own, found)) is not item:
            result = copy.copy(entries) if result is entries else result
            result[key] = new
    return result


def _is_option(word: object) -> bool:
    return isinstance(word, str) and word.startswith("--") and "=" not in word


def masked_text(name: str, value: str) -> str:
    """Return the text that stands for one hyperparameter's value."""
    if _is_secret(name, value):
        return MASK
    value = _KNOWN_SHAPES.sub(MASK, value)
    value = _OPTION.sub(lambda m: m[1] + m[2] + MASK if _is_secret(m[1], m[3]) else m[0], value)
    return _URL.sub(_masked_url, value)


def _masked_url(url: re.Match[str]) -> str:
    def mask_parameter(parameter: re.Match[str]) -> str:
        is_signing = _SIGNING_WORDS.intersection(_words(parameter[2])[-1:])
        is_secret = is_signing or _is_secret(parameter[2], parameter[3])
        return f"{parameter[1]}{parameter[2]}={MASK}" if is_secret else parameter[0]

    user, colon, _ = (url[2] or "").partition(":")
    login = f"{user}:{MASK}@" if colon else user
    return url[1] + login + url[3] + _PARAMETER.sub(mask_parameter, url[4] or "")


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _is_secret(name: str, value: str) -> bool:
    *_, before, last = ["", "", *_words(name)]
    if not value or _BRACKETED.fullmatch(value):  # such as "<pad>", or Trainer's own "<HUB_TOKEN>"
        return False
    if last in _SECRET_WORDS or (before, last) in _SECRET_ENDINGS:
        return True
    if last in ("key", "token") and before in _ISSUERS:
        return True
    is_wordlike = len(value) < _SHORTEST_UNKNOWN_TOKEN or " " in value or not value.isascii()
    return last == "token" and before not in _VOCABULARY and not is_wordlike
