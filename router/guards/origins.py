"""Keeps web pages of other origins out, by the headers that a browser sets and a page cannot. Pure.

Every HTTP server of pdserve uses these rules. `headers` must answer to names in lower case.
"""

import functools
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass

from router.guards.refusal import RefusedError
from router.protocol.apis import PROMPT_ROUTES, RESPONSES_PATH

ANY = "*"
INFERENCE_ROUTES = frozenset({*PROMPT_ROUTES, "/v1/models"})
"""The routes that an inference client calls. Only they, and those below the prefixes, are opened to other origins."""
INFERENCE_PREFIXES = ("/v1/models/", f"{RESPONSES_PATH}/")
LIVE_PAGE = "/"
EXPOSED_HEADERS = "x-request-id, x-pdserve-fallback, retry-after"
PREFLIGHT_SECONDS = 600
DEFAULT_PORTS = {"http": ":80", "https": ":443"}
AUTHORITY = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]+))(?::\d{1,5})?")
SCHEME = re.compile(r"[a-z][a-z0-9+.-]*")


@dataclass(frozen=True)
class OriginRules:
    """The host names and web origins that one server admits."""

    local_only: bool = False  # the server is on loopback and has no key, so DNS rebinding would open it to any page
    allowed_hosts: tuple[str, ...] = ()  # from `parse_host`
    allowed_origins: tuple[str, ...] = ()  # from `parse_origin`
    own_names: tuple[str, ...] = ()  # that it was told to listen on or to advertise

    def check(self, method: str, path: str, headers: Mapping[str, str]) -> dict[str, str]:
        """Returns the CORS headers that the response needs, which are none for most. Raises a 403."""
        host = headers.get("host")
        if host and (self.local_only or self.allowed_hosts) and not self._accepts_host(host):
            raise RefusedError(
                403,
                f"the Host {host[:100]!r} is not a name of this server. "
                "If it is that of your reverse proxy, add it to --allowed-hosts.",
            )

        # A browser names the origin of a script's call, and of any POST.
        origin = headers.get("origin")
        site = headers.get("sec-fetch-site")
        if origin is not None:
            if site == "same-origin" or (site is None and self._is_own(origin, host)):
                return {}
            return self._cors_headers(origin, path)

        # What is left is a program, or a browser that follows a link or loads an image or a frame.
        if path == LIVE_PAGE and headers.get("sec-fetch-dest", "document") == "document":
            return {}  # a link to the page. It holds no data, and cannot be framed.
        if site is not None:
            foreign = site not in ("same-origin", "none")
        else:  # browsers send no Sec-Fetch-Site over plain HTTP, except to loopback
            referer = headers.get("referer") if method in ("GET", "HEAD") else None
            foreign = referer is not None and not self._is_own(_origin_of(referer), host)
        if foreign:
            raise RefusedError(403, "a web page of another origin may not call this route")
        return {}

    def _accepts_host(self, host: str) -> bool:
        """Whether a Host header names this server, and not a domain that a page has pointed at our address."""
        name = _name_of(host)
        if _is_local(name) or (not self.local_only and _address_of(name) is not None):
            return True
        if name in map(str.lower, self.own_names):
            return True
        return ANY in self.allowed_hosts or name in map(_name_of, self.allowed_hosts)

    def _is_own(self, origin: str, host: str | None) -> bool:
        """Whether a page of this origin was served by this server."""
        scheme, _, authority = origin.lower().partition("://")
        if scheme not in DEFAULT_PORTS:
            return False
        spellings = {authority, authority + DEFAULT_PORTS[scheme]}
        if not spellings.isdisjoint(set(self.allowed_hosts) - {ANY}):
            return True  # behind a reverse proxy that replaces the Host
        if host is None or host.lower() not in spellings:
            return False
        return scheme == "http" or not _is_local(_name_of(host))  # only a proxy in front of us speaks HTTPS

    def _cors_headers(self, origin: str, path: str) -> dict[str, str]:
        refusal = f"a web page of another origin ({origin[:100]!r}) may not call this route"
        if not (path in INFERENCE_ROUTES or path.startswith(INFERENCE_PREFIXES)):
            raise RefusedError(403, refusal)
        if not (origin in self.allowed_origins or ANY in self.allowed_origins):
            raise RefusedError(403, f"{refusal}. To let it, add its origin to --cors-allowed-origins.")
        return {
            "access-control-allow-origin": origin if origin in self.allowed_origins else ANY,
            "access-control-expose-headers": EXPOSED_HEADERS,
            "vary": "Origin",
        }


def preflight_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """What the answer to an admitted origin's OPTIONS needs beside its CORS headers."""
    asked = headers.get("access-control-request-headers", "")
    return {
        "access-control-allow-methods": "GET, POST, PUT, DELETE",
        "access-control-allow-headers": asked if asked.isascii() and asked.isprintable() else "",
        "access-control-allow-private-network": "true",
        "access-control-max-age": str(PREFLIGHT_SECONDS),
    }


def may_be_from_any_page(method: str, headers: Mapping[str, str]) -> bool:
    """Whether this is a browser's GET that does not say where it is from, as that of an image over plain HTTP is."""
    if method not in ("GET", "HEAD") or "sec-fetch-site" in headers:
        return False
    return headers.get("user-agent", "").startswith("Mozilla/") and "accept-language" in headers


def is_loopback(address: str) -> bool:
    parsed = _address_of(address)
    return parsed is not None and parsed.is_loopback


def parse_host(text: str) -> str:
    """An entry of --allowed-hosts, as a browser would spell it. Raises ValueError."""
    host = text.lower()
    if host != ANY and not AUTHORITY.fullmatch(host):
        raise ValueError(f"{text!r} is not a host such as llm.example.com or llm.example.com:8443")
    return host


def parse_origin(text: str) -> str:
    """An entry of --cors-allowed-origins, as a browser would spell it. Raises ValueError."""
    if text == ANY:
        return text
    scheme, _, authority = text.lower().removesuffix("/").partition("://")
    if not (SCHEME.fullmatch(scheme) and AUTHORITY.fullmatch(authority)):
        raise ValueError(f"{text!r} is not an origin such as https://chat.example.com or http://localhost:3000")
    return f"{scheme}://{authority.removesuffix(DEFAULT_PORTS.get(scheme, ''))}"


def _origin_of(url: str) -> str:
    return "/".join(url.split("/")[:3])


@functools.lru_cache(maxsize=64)
def _name_of(host: str) -> str:
    """The name or address in a Host header, without its port. Empty if it is malformed."""
    match = AUTHORITY.fullmatch(host.lower())
    if match is None:
        return ""
    return match["address"] or match["name"].removesuffix(".")


@functools.lru_cache(maxsize=64)
def _is_local(name: str) -> bool:
    if (address := _address_of(name)) is not None:
        return address.is_loopback or address.is_unspecified
    return name == "localhost" or name.endswith(".localhost")


def _address_of(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
