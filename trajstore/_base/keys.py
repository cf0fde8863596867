"""A tensor's key: the steps down to it in its source, joined by slashes."""

# What `torch.compile`, and DataParallel or DistributedDataParallel, put into a module's names.
WRAPPER_STEPS = ("_orig_mod", "module")


def join(prefix: str, name: str) -> str:
    return f"{prefix}/{name}" if prefix else name


def escape(name: object) -> str:
    """Turn a name into one step of a key, escaping slashes so that they do not separate steps."""
    return str(name).replace("%", "%25").replace("/", "%2F") or "%"


def unescape(step: str) -> str:
    return "" if step == "%" else step.replace("%2F", "/").replace("%25", "%")


def below(key: str, prefix: str) -> str | None:
    """Return the rest of a key or path after the steps in `prefix`; None if it is not below."""
    if not prefix or key == prefix:
        return key[len(prefix) :]
    return key[len(prefix) + 1 :] if key.startswith(f"{prefix}/") else None


def without_wrappers(name: str) -> str:
    """Remove from a state_dict's key every step that a wrapper may have added."""
    return ".".join(step for step in name.split(".") if step not in WRAPPER_STEPS)
