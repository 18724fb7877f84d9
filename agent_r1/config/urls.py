"""Checking a URL that a user has given."""

import re

BASE_URL = re.compile(r"https?://([^\s/?#@]*@)?([\w.-]+|\[[0-9a-fA-F:]+\])(:(?P<port>[0-9]{1,5}))?(/[^\s?#]*)?")


def is_base_url(text: str, may_hold_password: bool = False) -> bool:
    """Whether this is an HTTP address to which a route can be appended."""
    if not (found := BASE_URL.fullmatch(text)):
        return False
    return 0 < int(found["port"] or 80) < 2**16 and (may_hold_password or "@" not in text)
