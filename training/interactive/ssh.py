"""An SSH server on the pod's loopback, for editors, rsync and port forwards.

It asks for no key: the only way to it is through the API server, which has asked for one.
"""

import asyncio
import contextlib
import fcntl
import os
import signal
import struct
import subprocess
import termios
from collections.abc import Callable
from pathlib import Path
from typing import Any

import asyncssh

_CHUNK_BYTES = 2**16


class Server:
    received_bytes = 0
    was_used = False

    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = variables

    async def listen(self, port: int) -> asyncssh.SSHAcceptor:
        os.chdir(self._variables["HOME"])  # where SFTP's relative paths start
        return await asyncssh.listen(
            "127.0.0.1",
            port,
            server_factory=lambda: _Connection(self),
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            process_factory=self._serve,
            sftp_factory=_Sftp,
            encoding=None,
            line_editor=False,
            gss_host=None,
            keepalive_interval=30,
        )

    async def receive(
        self, source: Any, target: Any, on_resize: Callable[[Any], object] = repr
    ) -> None:
        """From the client, until it has no more."""
        with contextlib.suppress(OSError, asyncssh.Error):
            while not source.at_eof():
                try:
                    data = await source.read(_CHUNK_BYTES)
                except asyncssh.TerminalSizeChanged as change:
                    on_resize((change.width, change.height))
                    continue
                except (asyncssh.BreakReceived, asyncssh.SignalReceived):
                    continue
                self.received_bytes += len(data)
                target.write(data)
                await target.drain()
            if target.can_write_eof():
                target.write_eof()

    async def _serve(self, process: "asyncssh.SSHServerProcess[bytes]") -> None:
        command = ["bash", *(["-c", process.command] if process.command else [])]
        variables = dict(self._variables)
        if agent := process.channel.get_agent_path():
            variables["SSH_AUTH_SOCK"] = agent
        place: dict[str, Any] = {"env": variables, "cwd": Path(variables["HOME"])}
        if process.term_type is not None:
            variables["TERM"] = "xterm-256color"
            status = await self._on_a_terminal(process, command, place)
        else:
            pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            child = await asyncio.create_subprocess_exec(
                command[0], *command[1:], start_new_session=True, **pipes, **place
            )
            typing = asyncio.create_task(self.receive(process.stdin, child.stdin))
            keys = child.stdin
            assert keys
            typing.add_done_callback(lambda _: keys.close())
            await asyncio.gather(
                send(child.stdout, process.stdout), send(child.stderr, process.stderr)
            )
            if process.is_closing():
                _hang_up(child)
            status = await child.wait()
            typing.cancel()
        process.exit(status if status >= 0 else 128 - status)

    async def _on_a_terminal(
        self, process: "asyncssh.SSHServerProcess[bytes]", command: list[str], place: Any
    ) -> int:
        ours, theirs = os.openpty()

        def resize(size: tuple[int, ...]) -> None:
            fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("HHHH", size[1], size[0], 0, 0))

        resize(process.term_size)
        child = await asyncio.create_subprocess_exec(
            "setsid", "--ctty", *command, stdin=theirs, stdout=theirs, stderr=theirs, **place
        )
        os.close(theirs)
        with contextlib.closing(_Terminal(ours)) as terminal:
            typing = asyncio.create_task(self.receive(process.stdin, terminal, resize))
            showing = asyncio.create_task(send(terminal, process.stdout))
            closed = asyncio.create_task(process.wait_closed())
            ended = asyncio.create_task(child.wait())
            await asyncio.wait([closed, ended], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([showing], timeout=1)  # a program in the background may keep it open
            for task in typing, showing, closed:
                task.cancel()
            await asyncio.wait([typing, showing, closed])
        return await child.wait()


async def send(source: Any, target: Any) -> None:
    """To the client, until either side ends."""
    with contextlib.suppress(OSError, asyncssh.Error):
        while data := await source.read(_CHUNK_BYTES):
            target.write(data)
            await target.drain()


def _hang_up(child: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGHUP)


class _Terminal:
    """The server's end of a pseudo-terminal, as a stream. Closing it hangs up."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor, self._unsent = descriptor, b""

    async def read(self, size: int) -> bytes:
        loop = asyncio.get_running_loop()
        await self._until(loop.add_reader, loop.remove_reader)
        return os.read(self._descriptor, size)

    def write(self, data: bytes) -> None:
        self._unsent += data

    async def drain(self) -> None:
        loop = asyncio.get_running_loop()
        while self._unsent:
            await self._until(loop.add_writer, loop.remove_writer)
            self._unsent = self._unsent[os.write(self._descriptor, self._unsent) :]

    def can_write_eof(self) -> bool:
        return False

    def close(self) -> None:
        os.close(self._descriptor)

    async def _until(self, watch: Callable[..., object], unwatch: Callable[[int], object]) -> None:
        watch(self._descriptor, (is_ready := asyncio.Event()).set)
        try:
            await is_ready.wait()
        finally:
            unwatch(self._descriptor)


class _Sftp(asyncssh.SFTPServer):
    def exit(self) -> None:
        self.channel.exit(0)  # or `scp` takes a finished copy for a failed one


class _Connection(asyncssh.SSHServer):
    def __init__(self, server: Server) -> None:
        self._server = server

    def begin_auth(self, username: str) -> bool:
        self._server.was_used = True
        return False

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> Any:
        """For `ssh -L` and `-D`. Editors talk through these, so their bytes count as use."""

        async def forward(source: Any, target: Any) -> None:
            with contextlib.closing(target), contextlib.suppress(OSError):
                answers, requests = await asyncio.open_connection(dest_host, dest_port)
                with contextlib.closing(requests):
                    asking = asyncio.create_task(self._server.receive(source, requests))
                    await send(answers, target)
                    asking.cancel()

        return forward

    def server_requested(self, listen_host: str, listen_port: int) -> bool:
        """For `ssh -R`, and not for other pods to reach."""
        return listen_host in ("localhost", "127.0.0.1", "::1")
