"""Keeping passwords, tokens and signatures out of what is stored and shown."""

import argparse
import copy
import re
import types
from typing import Any, TypeVar

T = TypeVar("T")
MASK = "***"

# A password may hold "@" or "/". But "host:80/run.tar@5" and "bucket/run.tar@5" name a frame.
_USER = r"(?:[^\s/:@\[]*:(?![0-9]+/)[^\s@]{0,999}@(?!sha256:)(?:[^\s/?]*@)?|[^\s/?]*@(?!sha256:))"
# A Path drops one slash of a URL.
_SCHEME = r"(?:[A-Za-z0-9]://|\b(?:https?|s?ftp|s3|gc?s|az|abfss?|hdfs|smb|ssh):/(?!/))"
_URL = re.compile(rf"({_SCHEME})({_USER})?([^\s?]*)(\?\S*)?")
_PUNCTUATION = "'\":,.;)]"
_PARAMETER = re.compile(r"([?&])([\w.-]{1,80})=([^&\s'\"]+)")
_SIGNATURE = re.compile(r"key|sig|.*signature", re.IGNORECASE)

# The rules for names go by their words, as in "hf token" for hf_token or HFToken.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ISSUER = (
    "api|access|secret|private|auth|oauth|license|signing|encryption|subscription|bearer|refresh"
    "|bot|sas|hf|hub|huggingface|wandb|comet|neptune|mlflow|openai|anthropic|gemini|azure|github"
)
_SECRET_NAME = re.compile(
    rf"((\b({_ISSUER}) ?(key|token)|password|passwd|passphrase|\bsecret|\bcredential)s?"
    r"|\bauthorization|\bwebhook( url)?|\bconnection string|\b(db|smtp|ftp) (pass|pwd)"
    r"|\bapi key (?!file|path|dir|env|name|id|header)\w+)$"
)
# Under these, a value is a secret only if it looks like one: a token may be a word of a vocabulary.
_DOUBTFUL_NAME = re.compile(r"\b(?<!cache )(?<!hash )(key|token|auth)s?$")
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{12}")
_WORDS_ONLY = re.compile(r"[a-z_ ]*")
# Such as "<pad>", Trainer's own "<HUB_TOKEN>", or a switch that was given as text.
_PLACEHOLDER = re.compile(r"\s*(<.*>|\[.*\]|true|false|none|null|)\s*", re.DOTALL | re.IGNORECASE)
# These are secrets under any name, as in a command line that was stored whole.
_KNOWN_SHAPES = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|sk-(?:proj-|ant-)[\w-]{30,}"
    r"|sk-[A-Za-z0-9]{32,}|xox[abp]-[\w-]{20,})"
)
# A setting inside a text: --name value, name=value or "name": "value".
_SETTING = re.compile(
    r"""(?<![\w.-])(--[\w.-]{1,80} (?!--)|[\w.-]{1,80}=|[\w.-]{1,80}["']: ?(?=["']))"""
    r"""(["']?)([^\s'"&;,]+)"""
)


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
    result, words = entries, _words(name)
    holds_secrets = words == "token" or _SECRET_NAME.search(words)  # {"api_keys": {"openai": ...}}
    for key, item in entries.items():
        own = name if holds_secrets else f"{name}.{key}" if key == "key" else str(key)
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
    if name.endswith("template"):  # a tokenizer's is a program, which speaks of tokens
        return value
    value = _URL.sub(_masked_url, _KNOWN_SHAPES.sub(MASK, value))
    return _SETTING.sub(lambda m: m[1] + m[2] + MASK if _is_secret(m[1], m[3]) else m[0], value)


def _masked_url(url: re.Match[str]) -> str:
    def mask_signature(parameter: re.Match[str]) -> str:
        start, name, _ = parameter.groups()
        return f"{start}{name}={MASK}" if _SIGNATURE.fullmatch(name) else parameter[0]

    user, colon, _ = (url[2] or "").partition(":")
    login = f"{user}:{MASK}@" if colon else f"{MASK}@" if _RANDOM.search(user) else user
    return url[1] + login + url[3] + _PARAMETER.sub(mask_signature, url[4] or "")


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name[-200:])).lower()


def _is_secret(name: str, value: str) -> bool:
    words = _words(name)
    if _SECRET_NAME.search(words):
        return not _PLACEHOLDER.fullmatch(value)
    if not _DOUBTFUL_NAME.search(words) or _PLACEHOLDER.fullmatch(value):
        return False
    # Hugging Face's own argument is a bare `token`.
    return not _WORDS_ONLY.fullmatch(value) if words == "token" else bool(_RANDOM.search(value))
