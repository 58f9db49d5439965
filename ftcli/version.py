"""Holds ftcli's version, and looks up those of other packages."""

__version__ = "0.1.0"


def installed_version(package: str) -> str | None:
    """Returns the installed version of a package, or None if it is not installed."""
    from importlib.metadata import PackageNotFoundError, version  # which is slow to import

    try:
        return version(package)
    except PackageNotFoundError:
        return None
