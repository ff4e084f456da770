"""Decides which requests the station answers."""

import base64
import binascii
import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from anomaly_jax.errors import UserError

if TYPE_CHECKING:
    from starlette.datastructures import Headers

TOKEN_VARIABLE = "STATION_TOKEN"
_SHORTEST_TOKEN = 16


class Token(NamedTuple):
    value: str
    place: str
    """Where a user finds it."""


def find_token(store: Path | None) -> Token:
    """From the environment, or else from the store, in which it is made once. Without a store, a new one."""
    if value := os.environ.get(TOKEN_VARIABLE):
        place = f"in the environment variable {TOKEN_VARIABLE}"
    elif store:
        file = store / "token"
        if not file.exists() or not file.stat().st_size:
            file.touch(mode=0o600)
            file.write_text(secrets.token_urlsafe(24))
        value, place = file.read_text(encoding="utf-8-sig").strip(), f"in {file}"
    else:
        value = place = secrets.token_urlsafe(24)
    if len(value) < _SHORTEST_TOKEN or not value.isascii():
        raise UserError(f"the token {place} must have at least {_SHORTEST_TOKEN} ASCII characters")
    return Token(value, place)


def _given_token(authorization: str) -> bytes:
    """A program sends it as a bearer token. A browser sends it as the password, with any user name."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() != "basic":
        return credentials.strip().encode()
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except (binascii.Error, ValueError):
        return b""


class Refusal(NamedTuple):
    status: int
    detail: str


class Access(NamedTuple):
    token: str = ""
    """Without one, nothing that needs a token is allowed."""
    is_open: bool = True
    """Whether inspecting and looking need no token."""
    host_names: tuple[str, ...] = ()
    """If any are given, it answers only to these. A web page could otherwise point its own name here."""

    def refusal(self, method: str, path: str, headers: "Headers") -> Refusal | None:
        host, origin, is_reading = headers.get("host", ""), headers.get("origin"), method in ("GET", "HEAD")
        name = host.rpartition("]")[0].removeprefix("[") or host.partition(":")[0]
        if self.host_names and name.lower() not in self.host_names:
            return Refusal(400, "this station does not answer to that host name")
        # A browser says which site a request comes from. Another site may only link to the page.
        site = headers.get("sec-fetch-site")
        is_foreign = (
            site not in ("same-origin", "none") if site else bool(origin and urlsplit(origin).netloc != host)
        )
        if is_foreign and not (is_reading and path == "/"):
            return Refusal(403, "requests from other web sites are refused")
        if path == "/health" or (self.is_open and (is_reading or path == "/predict")):
            return None
        if self.token and secrets.compare_digest(
            _given_token(headers.get("authorization", "")), self.token.encode()
        ):
            return None
        return Refusal(401, "this needs the station's token, in the header 'Authorization: Bearer TOKEN'")
