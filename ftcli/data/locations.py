"""Says which client a URL takes, and explains a failure to fetch it. Data files and images share this."""

from typing import NamedTuple

from ftcli.errors import FtcliError, causes, first_line, full_disk
from ftcli.masking import masked

_CHECK_ACCESS = "Check it and your credentials."


class FetchFailure(NamedTuple):
    """Why a URL could not be read, with no secret in it."""

    cause: str  # a clause; or if it is the input's fault, what follows the URL in a sentence
    fix: str
    is_input_fault: bool = False

    @property
    def clause(self) -> str:
        """Returns the cause as a clause that can follow a colon."""
        if self.is_input_fault:
            return f"it {self.cause}"
        return self.cause


def is_on_web(url: str) -> bool:
    """Returns whether a URL is HTTP or HTTPS. ftcli.web fetches those, and fsspec any other."""
    return url.lower().startswith(("http://", "https://"))


def fetch_failure(error: Exception) -> FetchFailure | None:
    """Explains an exception of ftcli.web or of a file system. Returns None if ftcli has explained it already."""
    from ftcli.http_client import WebError, status_behind

    if isinstance(error, FtcliError) and not isinstance(error, WebError):
        return None
    disk_error = full_disk(error)
    if disk_error:
        return FetchFailure(disk_error, "Free some space, or set FTCLI_CACHE to another folder.")
    refusal = error if isinstance(error, WebError) else status_behind(error)
    if refusal:
        response = f"the server {refusal.cause.rstrip('.')}"
        if refusal.http_status in (404, 410):
            return FetchFailure(f"does not exist: {response}", _CHECK_ACCESS, is_input_fault=True)
        if refusal.http_status in (401, 403):
            return FetchFailure(f"may not be read: {response}", _CHECK_ACCESS, is_input_fault=True)
        return FetchFailure(response, refusal.fix)
    # File systems raise FileNotFoundError from a failure of the network, too.
    outages = [link for link in causes(error) if isinstance(link, ConnectionError | TimeoutError)]
    if isinstance(error, FileNotFoundError) and not outages:
        return FetchFailure("does not exist", _CHECK_ACCESS, is_input_fault=True)
    if isinstance(error, PermissionError) and not outages:
        return FetchFailure(f"may not be read: {_described(error)}", _CHECK_ACCESS, is_input_fault=True)
    return FetchFailure(_described([*outages, error][0]), "Check the network and your credentials; --debug says more.")


def _described(error: BaseException) -> str:
    return f"{masked(first_line(error)).rstrip('.')} ({type(error).__name__})"
