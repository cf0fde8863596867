"""Ray's storage, which is one of pyarrow's file systems, as a path or a URL for fsspec."""

from typing import Any

from trajstore._storage import urls


def address(system: Any, folder: str) -> str | None:
    """With the credentials that Ray was given. None for a kind that fsspec does not know."""
    if system.type_name == "local":
        return folder
    if system.type_name == "s3":
        return urls.parse(f"s3://{folder}", _of_s3(system.__reduce__()[1][0]))
    if system.type_name in ("gcs", "abfs"):
        return urls.parse(f"{system.type_name}://{folder}")
    if (inner := getattr(getattr(system, "handler", None), "fs", None)) is not None:
        return urls.parse(inner.unstrip_protocol(folder), inner.storage_options)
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
