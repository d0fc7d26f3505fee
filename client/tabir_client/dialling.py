"""Opens a site's channel, and says why a call on it failed."""

import base64
import re
import time
import urllib.parse
import urllib.request
from typing import NamedTuple

import grpc

from tabir_core.errors import InputError, RunError
from tabir_core.network import channel
from tabir_core.network.identity import Identity
from tabir_core.network.pem import certificates_pem, key_pem

Code = grpc.StatusCode

REFUSALS = (Code.FAILED_PRECONDITION, Code.PERMISSION_DENIED, Code.ALREADY_EXISTS, Code.ABORTED)
# Longer than gRPC repeats the error of a single try.
HANG_UP_SECONDS = 5.0
OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", int(channel.LONGEST_BACKOFF_SECONDS * 500)),
    # Or a coordinator that restarts at another address would be sought at the old one for 30 s.
    ("grpc.dns_min_time_between_resolutions_ms", int(channel.LONGEST_BACKOFF_SECONDS * 500)),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),  # or gRPC would keep a copy of each upload
]


def open_channel(address: str, identity: Identity) -> tuple[grpc.Channel, str]:
    """The channel, and its route in words."""
    credentials = grpc.ssl_channel_credentials(
        certificates_pem(identity.authority), key_pem(identity.key), certificates_pem(identity.chain)
    )
    proxy = _proxy_for(address)
    way = proxy.options if proxy else [("grpc.enable_http_proxy", 0)]
    route = f"{address} through the proxy {proxy.address}" if proxy else address
    # Without the scheme, a host named `dns` or `unix` would be taken for one.
    return grpc.secure_channel(f"dns:///{address}", credentials, [*channel.OPTIONS, *OPTIONS, *way]), route


class _Proxy(NamedTuple):
    address: str
    login: bytes

    @property
    def options(self) -> list[tuple[str, object]]:
        """The login goes apart, since an older gRPC passes by a proxy whose user or password holds an @."""
        header = ("grpc.http_connect_headers", f"Proxy-Authorization:Basic {base64.b64encode(self.login).decode()}")
        return [("grpc.http_proxy", f"http://{self.address}"), *[header] * bool(self.login)]


def _proxy_for(address: str) -> _Proxy | None:
    """gRPC would read the variables only in lower case, and ignore a proxy that it does not understand."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get("grpc") or proxies.get("https") or proxies.get("http")
    if not proxy or urllib.request.proxy_bypass(address):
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
    return _Proxy(place if port else f"{place}:80", urllib.parse.unquote_to_bytes(login))  # gRPC would try port 443


class Diagnosis:
    """Of a site's failures to connect, one after another."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._hung_up_since: float | None = None

    def obstacle(self, error: grpc.RpcError, ever_admitted: bool) -> str:
        """What is in the way, if redialling may help. If it cannot, raises the error to end with."""
        details = channel.printable(error.details() or "")
        if error.code() in REFUSALS:
            raise (RunError if ever_admitted else InputError)(f"The coordinator refused this site: {details}.")
        cause = self._known_cause(details)
        if cause and not ever_admitted:
            raise InputError(cause)
        return cause or re.sub(r".*last error: \w+: \S+ ", "", details)[:200]

    def _known_cause(self, details: str) -> str | None:
        # A server that rejects a certificate says nothing, and hangs up once the site's half of TLS is done.
        got_through = "last error" in details and not re.search("[Hh]andshake|connect to remote host|[Pp]roxy", details)
        hung_up = got_through and re.search("closed|reset|pipe", details)
        self._hung_up_since = (self._hung_up_since or time.monotonic()) if hung_up else None
        if self._hung_up_since and time.monotonic() - self._hung_up_since > HANG_UP_SECONDS:
            return (
                f"The coordinator at {self._address} does not accept this site's certificate: it is from an authority "
                "that the coordinator does not trust, or is not valid by the coordinator's clock. Ask for another."
            )
        host, _ = channel.split_address(self._address, "--server")
        distrust = f"Cannot trust the server at {self._address}:"
        causes = {
            "Hostname Verification Check failed": f"{distrust} its certificate was not issued for {host!r}. Dial a "
            "name that was given to `tabir certs issue --host`, or issue it again with this one.",
            "certificate has expired": f"{distrust} its certificate has expired. Its operator must renew it.",
            "CERTIFICATE_VERIFY_FAILED": f"{distrust} its certificate is not from this site's authority. Use "
            "identities from one and the same authority.",
            "WRONG_VERSION_NUMBER": f"{distrust} it does not speak TLS, so it is no coordinator. Check the port.",
            "response code 407": "The proxy wants a password. Set https_proxy to http://USER:PASSWORD@HOST:PORT.",
        }
        return next((cause for sign, cause in causes.items() if sign in details), None)
