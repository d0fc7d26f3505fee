"""Finds the HTTP proxy, if any, through which a site reaches the coordinator."""

import base64
import ipaddress
import urllib.parse
import urllib.request
from contextlib import suppress
from typing import NamedTuple

from tabir_core.errors import InputError


class Proxy(NamedTuple):
    """An HTTP proxy's HOST:PORT, and its login as USER:PASSWORD, which may be empty."""

    address: str
    login: bytes

    @property
    def headers(self) -> dict[str, str]:
        return {"Proxy-Authorization": f"Basic {base64.b64encode(self.login).decode()}"} if self.login else {}

    @property
    def options(self) -> list[tuple[str, object]]:
        """The gRPC channel options for this proxy.

        The login goes in a header, since an older gRPC bypasses a proxy whose user or password holds an @.
        """
        headers = [("grpc.http_connect_headers", f"{name}:{value}") for name, value in self.headers.items()]
        return [("grpc.http_proxy", f"http://{self.address}"), *headers]


def proxy_for(address: str) -> Proxy | None:
    """Returns the proxy for this address from the usual environment variables, or None.

    gRPC would read them only in lower case, and ignore a proxy that it cannot parse.
    """
    proxies = urllib.request.getproxies()
    proxy = proxies.get("grpc") or proxies.get("https") or proxies.get("http")
    if not proxy or urllib.request.proxy_bypass(address) or _is_in_a_range(address, proxies.get("no", "")):
        return None
    try:
        parts = urllib.parse.urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        port = parts.port
    except ValueError:
        raise InputError(
            "https_proxy must be http://USER:PASSWORD@HOST:PORT, with any / ? # [ ] in the password percent-encoded."
        ) from None
    if parts.scheme != "http":
        raise InputError(f"The proxy in https_proxy must be an http:// one, not {parts.scheme}://. TLS runs inside it.")
    login, _, place = parts.netloc.rpartition("@")
    return Proxy(place if port else f"{place}:80", urllib.parse.unquote_to_bytes(login))  # gRPC would try port 443


def _is_in_a_range(address: str, no_proxy: str) -> bool:
    """Returns whether the host is an IP address in a `no_proxy` range such as 10.0.0.0/8.

    As in curl, a name is not resolved.
    """
    host = address.rpartition(":")[0].strip("[]")
    for entry in no_proxy.replace(",", " ").split():
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.replace("[", "").replace("]", ""), False):
                return True
    return False
