"""A tensor's key: the steps down to it in its source, joined by slashes."""

# What `torch.compile`, and DataParallel or DistributedDataParallel, put into a module's names.
WRAPPER_STEPS = ("_orig_mod", "module")


def join(prefix: str, name: str) -> str:
    return f"{prefix}/{name}" if prefix else name


def escape(name: object) -> str:
    """One step of a key, in which a slash is not a separator."""
    return str(name).replace("%", "%25").replace("/", "%2F") or "%"


def unescape(step: str) -> str:
    return "" if step == "%" else step.replace("%2F", "/").replace("%25", "%")


def below(key: str, prefix: str) -> str | None:
    """The rest of a key or a path that starts with these steps."""
    if not prefix or key == prefix:
        return key[len(prefix) :]
    return key[len(prefix) + 1 :] if key.startswith(f"{prefix}/") else None


def without_wrappers(name: str) -> str:
    """A state_dict's name without any step that may be a wrapper's."""
    return ".".join(step for step in name.split(".") if step not in WRAPPER_STEPS)
