"""Reads Paddock's version from its installed metadata."""


def paddock_version() -> str:
    from importlib import metadata  # slow to import

    try:
        return metadata.version("paddock")
    except metadata.PackageNotFoundError:  # as when the GPU tests run from a checkout
        return "(not installed)"
