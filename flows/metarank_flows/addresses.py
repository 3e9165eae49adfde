"""Tell addresses on this machine from the others."""

import ipaddress
from urllib.parse import urlsplit


def is_loopback(address: str) -> bool:
    """Of a host, `host:port` or a URL. No name is looked up."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        pass
    try:
        host = urlsplit(address if "://" in address else f"//{address}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
