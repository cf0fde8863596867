"""Ray's storage, which is one of pyarrow's file systems, as a path or a URL for fsspec."""

import os
from typing import Any

from trajstore._storage.location import Location


def locate(system: Any, folder: str, name: str) -> Location | None:
    """Locate a file in Ray's folder, with Ray's credentials; or None if fsspec cannot reach it."""
    path = f"{folder.rstrip('/')}/{name}"
    if system.type_name == "local":
        return Location.of(os.path.join(folder, name))
    if system.type_name == "s3":
        return Location.of(f"s3://{path}", _of_s3(system.__reduce__()[1][0]))
    if system.type_name in ("gcs", "abfs"):
        return Location.of(f"{system.type_name}://{path}")
    if (inner := getattr(getattr(system, "handler", None), "fs", None)) is not None:
        return Location.of(inner.unstrip_protocol(path), inner.storage_options)
    return None


def _of_s3(given: dict[str, Any]) -> dict[str, Any]:
    names = {"access_key": "key", "secret_key": "secret", "session_token": "token"}
    options = {ours: given[theirs] for theirs, ours in names.items() if given.get(theirs)}
    if endpoint := given.get("endpoint_override"):
        has_scheme = "://" in endpoint
        options["endpoint_url"] = endpoint if has_scheme else f"{given['scheme']}://{endpoint}"
    if region := given.get("region"):
        options["client_kwargs"] = {"region_name": region}
    return options | ({"anon": True} if given.get("anonymous") else {})
