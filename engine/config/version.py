"""Reads Paddock's version from its installed metadata."""

from importlib import metadata


def paddock_version() -> str:
    try:
        return metadata.version("paddock")
    except metadata.PackageNotFoundError:  # as when the GPU tests run from a checkout
        return "(not installed)"
