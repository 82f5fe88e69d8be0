"""Wait for servers to come up."""

import time
from collections.abc import Sequence

import httpx

from autorule.errors import AutoRuleError, UsageError


def wait_until_healthy(urls: Sequence[str], seconds: float) -> None:
    end = time.monotonic() + seconds
    for url in urls:
        while not _is_healthy(url):
            if time.monotonic() >= end:
                raise AutoRuleError(
                    f"{url} did not come up in {seconds:g} seconds. "
                    "Read that server's log, or raise --timeout."
                )
            time.sleep(1)


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url.rstrip('/').removesuffix('/v1')}/health", timeout=5).is_success
    except (httpx.UnsupportedProtocol, httpx.InvalidURL):
        raise UsageError(f"{url} is not a URL like http://127.0.0.1:8011/v1. Correct it.") from None
    except httpx.HTTPError:
        return False
