"""A client for the Proxmox VE API. It can only read, and each call has a time limit."""

import re
import ssl
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import httpx

from zerolab.errors import UnreachableError, UsageError, ZerolabError

TOKEN_VARIABLE = "PROXMOX_VE_API_TOKEN"
_TIMEOUT_S = httpx.Timeout(30, connect=8)
_TOKEN = re.compile(r"[!-~]+@[\w.-]+![\w.-]+=[\w-]+", re.ASCII)
# Proxmox's own statuses for a host of the cluster that did not answer the one that we asked.
_RELAY_FAILED = range(595, 600)


class RefusedError(ZerolabError):
    def __init__(self, path: str, status: int, reason: str) -> None:
        super().__init__(f"Proxmox refused {path}: {status} {reason}")
        self.status = status
        self.reason = reason


class UntrustedError(ZerolabError):
    """The host's certificate did not pass."""


def clean_token(token: str | None) -> str:
    """No message quotes the token."""
    fix = (
        "run `pulumi config set --secret zerolab:proxmox_token`, "
        f"or set {TOKEN_VARIABLE}, to USER@REALM!NAME=SECRET"
    )
    if not token:
        raise UsageError("there is no Proxmox API token", fix)
    token = token.strip().removeprefix("PVEAPIToken=")
    if not _TOKEN.fullmatch(token):
        raise UsageError("the Proxmox API token lacks its id or its secret", fix)
    return token


def options(text: str, first: str = "") -> dict[str, str]:
    """Splits a property string such as `local:1,ssd=1`. A value without a key gets `first`."""
    pairs = (part.partition("=") for part in text.split(",") if part)
    return {(key if equals else first): (value if equals else key) for key, equals, value in pairs}


@dataclass(frozen=True)
class ProxmoxApi:
    endpoint: str
    token: str = field(repr=False)
    ca: str = ""
    """Certificates to trust in place of the system's."""
    insecure: bool = False

    @cached_property
    def _client(self) -> httpx.Client:
        trust = ssl.create_default_context(cadata=self.ca or None)
        # Proxmox's own authority lacks an extension that Python asks for since 3.13.
        trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return httpx.Client(
            base_url=f"{self.endpoint}/api2/json",
            headers={"Authorization": f"PVEAPIToken={self.token}"},
            verify=False if self.insecure else trust,
            timeout=_TIMEOUT_S,
        )

    def get(self, path: str, /, **query: str | int) -> Any:
        try:
            response = self._client.get(path, params=query)
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise self._untrusted(str(error)) from None
            raise UnreachableError(
                f"{self.endpoint} does not answer: {error}",
                "check proxmox.endpoint (the port is usually 8006), and the route to it",
            ) from None
        if response.status_code == 401:
            raise ZerolabError(
                f"Proxmox does not accept the token {self.token.rpartition('=')[0]}",
                "check that it has not expired, and that its secret was copied whole",
            )
        if response.status_code in _RELAY_FAILED:
            raise UnreachableError(f"{path}: {response.reason_phrase}", "check that host")
        try:
            body = response.json()
            data = body["data"]
        except (ValueError, KeyError, TypeError):
            if response.status_code == 403:
                raise RefusedError(path, 403, response.reason_phrase) from None
            raise UnreachableError(
                f"{self.endpoint} answers {response.status_code}, and not as Proxmox does",
                "check proxmox.endpoint; the port is usually 8006",
            ) from None
        if response.is_error:
            reason = " ".join([response.reason_phrase, *(body.get("errors") or {}).values()])
            raise RefusedError(path, response.status_code, reason)
        return data

    def is_free(self, vm_id: int) -> bool:
        """Counts containers too, and VMs that the token cannot see or whose host is down."""
        try:
            self.get("/cluster/nextid", vmid=vm_id)
        except RefusedError as error:
            if "already exists" not in error.reason:
                raise
            return False
        return True

    def config(self, host: str, vm_id: int) -> dict[str, Any] | None:
        """None if that host has no such VM, or the token may not see it."""
        try:
            found: dict[str, Any] = self.get(f"/nodes/{host}/qemu/{vm_id}/config")
        except RefusedError as error:
            if error.status != 403 and "does not exist" not in error.reason:
                raise
            return None
        return found

    def _untrusted(self, error: str) -> UntrustedError:
        reason = re.sub(r".*verify failed: | \(_ssl.*", "", error)
        return UntrustedError(
            f"the certificate of {self.endpoint} is not trusted: {reason}",
            "put a name or address that the certificate lists into proxmox.endpoint"
            if "mismatch" in reason
            else "copy /etc/pve/pve-root-ca.pem from the host and name it in proxmox.ca_file; "
            "or set proxmox.insecure: true, which lets anyone on the way read the token",
        )
