"""The one check of a URL that a user has given."""

import re
from urllib.parse import urlsplit


def is_base_url(text: str, may_hold_password: bool = False) -> bool:
    """Whether this is an HTTP address to which a route can be appended."""
    try:
        parts = urlsplit(text)
        has_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and not re.search(r"[\s?#]", text) and (may_hold_password or "@" not in parts.netloc)
