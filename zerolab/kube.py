"""A small client for the Kubernetes API, in plain dictionaries, with a time limit on each call."""

import contextlib
import json
import socket
import ssl
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import urllib3
import websocket
import yaml
from kubernetes import client, config
from kubernetes.stream import ws_client

from zerolab.errors import UnreachableError, UsageError, ZerolabError

Object = dict[str, Any]

_TIMEOUT_S = (5, 60)
# Kueue's two webhooks each close a connection after 90 idle seconds, which can be just as the API
# server uses it. Nothing is stored before they have answered, so the request can be made again.
_WEBHOOK_RETRIES = 2
_CHECK = "check that the lab's machines are running"
# The client keeps certificates in files that threads share, and names each before it is written.
_LOADING = threading.Lock()


class ApiError(ZerolabError):
    def __init__(self, status: int, message: str) -> None:
        if status == 401:
            super().__init__(
                "the lab does not accept this kubeconfig: it has expired, or was revoked",
                "a member gets a new one from the administrator's `zerolab access`",
            )
        else:
            # A policy's own words follow the names of the policy and its binding.
            super().__init__(f"Kubernetes refused: {message.rpartition('denied request: ')[2]}")
        self.status = status


def path_of(resource: str, namespace: str | None = None, name: str = "") -> str:
    """`resource` is `pods`, or `ray.io/v1/rayjobs`."""
    group, _, plural = resource.rpartition("/")
    parts = [f"/apis/{group}" if group else "/api/v1", namespace and f"namespaces/{namespace}"]
    return "/".join(filter(None, [*parts, plural, name]))


@dataclass(frozen=True)
class Server:
    url: str
    authority: str
    """The certificate that vouches for it, or empty for the system's."""
    name: str | None
    """In its certificate, if that is not the one in `url`."""
    insecure: bool


class Kube:
    def __init__(self, kubeconfig: str, context: str | None = None) -> None:
        """`kubeconfig` is the file's text or its path, as Pulumi's provider takes it."""
        settings = client.Configuration()
        try:
            with _LOADING:
                if "\n" in kubeconfig:
                    config.load_kube_config_from_dict(yaml.safe_load(kubeconfig), context, settings)
                else:
                    config.load_kube_config(kubeconfig, context, settings, persist_config=False)
        except (config.ConfigException, yaml.YAMLError, OSError, TypeError):
            name = "the stack's kubeconfig" if "\n" in kubeconfig else kubeconfig
            raise UsageError(f"{name} is missing, or is not a usable kubeconfig") from None
        settings.retries = False
        self._settings = settings
        self._client = client.ApiClient(settings)
        self.kubeconfig = kubeconfig

    @property
    def server(self) -> Server:
        settings = self._settings
        authority = Path(settings.ssl_ca_cert).read_text("ascii") if settings.ssl_ca_cert else ""
        return Server(settings.host, authority, settings.tls_server_name, not settings.verify_ssl)

    def call(self, method: str, path: str, body: object = None, **query: str) -> Object:
        return cast(Object, json.loads(self._request(method, path, body, query)))

    def merge(self, path: str, change: Object) -> None:
        """A JSON merge patch, in which None removes a key. Passes over an object that is gone."""
        try:
            self._request("PATCH", path, change, {}, "application/merge-patch+json")
        except ApiError as error:
            if error.status != 404:
                raise

    def log(self, namespace: str, pod: str, container: str, previous: bool = False) -> str:
        """The end of a container's log, or why there is none."""
        query = {"container": container, "tailLines": "25", "previous": json.dumps(previous)}
        try:
            text = self._request("GET", f"{path_of('pods', namespace, pod)}/log", None, query)
        except ApiError as error:
            return error.message
        return text.decode(errors="replace").strip()

    def _request(
        self,
        method: str,
        path: str,
        body: object,
        query: dict[str, str],
        kind: str = "",
        retries: int = _WEBHOOK_RETRIES,
    ) -> bytes:
        # Any other PATCH is a server-side apply.
        kind = kind or ("application/apply-patch+yaml" if method == "PATCH" else "application/json")
        try:
            response = self._client.call_api(
                path,
                method,
                query_params=list(query.items()),
                header_params={"Content-Type": kind, "Accept": "application/json"},
                body=body,
                auth_settings=["BearerToken"],
                _preload_content=False,
                _return_http_data_only=True,
                _request_timeout=_TIMEOUT_S,
            )
            return bytes(response.data)
        except client.ApiException as error:
            message = error.reason
            with contextlib.suppress(ValueError, TypeError, KeyError):
                message = json.loads(error.body)["message"]
            if retries and error.status == 500 and "failed calling webhook" in message:
                return self._request(method, path, body, query, kind, retries - 1)
            if not error.status or error.status >= 500:
                raise self._unreachable(message) from None
            if '"system:anonymous"' in message:  # the client goes on after a failed command
                raise UnreachableError(
                    "the kubeconfig's credential command failed, for the reason printed above",
                    "with a jump host, check `ssh` to it, and that nothing else has the port",
                ) from None
            raise ApiError(error.status, message) from None
        except urllib3.exceptions.HTTPError as error:
            raise self._unreachable(error) from None

    def find(self, path: str, method: str = "GET", **query: str) -> Object | None:
        """None if there is no such object."""
        try:
            return self.call(method, path, **query)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def items(self, path: str, selector: str = "") -> list[Object]:
        found: list[Object] = (self.find(path, labelSelector=selector) or {}).get("items", [])
        return found

    @contextlib.contextmanager
    def execute(
        self,
        namespace: str,
        pod: str,
        command: Sequence[str],
        stdin: bool = True,
        tty: bool = False,
    ) -> Iterator["Process"]:
        streams = {"stdin": stdin, "stdout": True, "stderr": not tty, "tty": tty}
        query = [("command", list(command)), *((k, "true") for k, on in streams.items() if on)]
        connection = self._websocket(namespace, pod, "exec", query)
        connection.settimeout(_TIMEOUT_S[1] * 2)
        try:
            yield Process(connection)
        finally:
            connection.shutdown()

    def forward(self, namespace: str, pod: str, port: int) -> socket.socket:
        """A connection to a pod's port."""
        connection = self._websocket(namespace, pod, "portforward", [("ports", str(port))])
        return cast(socket.socket, ws_client.PortForward(connection, [port]).socket(port))

    def _websocket(
        self, namespace: str, pod: str, action: str, query: Sequence[tuple[str, object]]
    ) -> websocket.WebSocket:
        url = f"{self._settings.host}{path_of('pods', namespace, pod)}/{action}"
        headers: dict[str, str] = {}
        self._client.update_params_for_auth(headers, [], ["BearerToken"])
        websocket.setdefaulttimeout(_TIMEOUT_S[1] // 3)
        try:
            url = ws_client.get_websocket_url(url, query)
            return cast(
                websocket.WebSocket, ws_client.create_websocket(self._settings, url, headers)
            )
        except (OSError, websocket.WebSocketException) as error:
            reason = str(error).partition(" -+-+- ")[0]
            raise UnreachableError(f"could not reach the pod {pod}: {reason}", _CHECK) from None

    def _unreachable(self, reason: object) -> UnreachableError:
        return UnreachableError(
            f"the cluster at {self._settings.host} does not answer: {reason}", _CHECK
        )


class Process:
    """The standard streams of a command in a pod."""

    def __init__(self, connection: websocket.WebSocket) -> None:
        self._connection = connection
        self._errors = b""

    def send(self, data: bytes, channel: int = 0) -> None:
        with self._guard():
            self._connection.send_binary(bytes([channel]) + data)

    def fileno(self) -> int:
        return int(self._connection.fileno())

    def has_more(self) -> bool:
        """TLS may hold data that `select` does not see."""
        sock = self._connection.sock
        return isinstance(sock, ssl.SSLSocket) and sock.pending() > 0

    def frame(self) -> tuple[int | None, bytes]:
        """The next piece of any stream, with its channel: None for the connection's own."""
        with self._guard():
            opcode, frame = self._connection.recv_data(control_frame=True)
            if opcode == websocket.ABNF.OPCODE_CLOSE:
                raise websocket.WebSocketException("it ended")
        is_data = opcode == websocket.ABNF.OPCODE_BINARY and frame
        return (int(frame[0]), bytes(frame[1:])) if is_data else (None, b"")

    def receive(self) -> bytes:
        """The next piece of standard output. Raises once the command has ended."""
        while True:
            channel, data = self.frame()
            if channel != 1:
                # The status quotes the whole command, which would hide what that has printed.
                self._errors += b"" if channel == 3 and self._errors else data
            elif data:
                return data

    def finish(self) -> tuple[bool, str]:
        """Waits for the command's end. Returns whether it succeeded, and all that it printed."""
        printed, status = b"", b""
        with self._guard():
            while (received := self._connection.recv_data())[0] != websocket.ABNF.OPCODE_CLOSE:
                frame = received[1]
                if frame[:1] == b"\3":
                    status += frame[1:]
                else:
                    printed += frame[1:]
        ending = json.loads(status or "{}")
        text = printed.decode(errors="replace").strip() or ending.get("message", "")
        return ending.get("status") == "Success", text

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except (OSError, websocket.WebSocketException) as error:
            reason = self._errors.decode(errors="replace")[-500:] or error
            raise UnreachableError(f"lost the connection to a pod: {reason}", "try again") from None


def condition(item: Object, kind: str) -> Object:
    """The object's condition of that type, or an empty one."""
    conditions = item.get("status", {}).get("conditions") or []
    return next((entry for entry in conditions if entry["type"] == kind), {})


def is_ready(item: Object) -> bool:
    ready = condition(item, "Ready").get("status") == "True"
    return ready and "deletionTimestamp" not in item["metadata"]


def container_statuses(pod: Object) -> list[Object]:
    status = pod["status"]
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def why_waiting(pod: Object) -> str:
    """What keeps the pod from starting, if Kubernetes says."""
    if (scheduled := condition(pod, "PodScheduled")).get("status") == "False":
        return f"waiting for a node: {scheduled.get('message')}"
    for container in container_statuses(pod):
        if message := container["state"].get("waiting", {}).get("message"):
            return f"a pod cannot start: {message}"
    return ""
