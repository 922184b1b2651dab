"""The node's end of a shell: a pseudo-terminal or three pipes, joined to a call."""

import asyncio
import contextlib
import fcntl
import os
import signal
import struct
import termios
from collections.abc import Callable, Iterable, Mapping

from muster_proto import shell_pb2 as api
from muster_proto.rpc.channels import grpc
from muster_proto.specs import HANG_UP_GRACE_S
from muster_proto.util import text
from muster_worker.programs.messages import LaunchOrder
from muster_worker.shim.messages import Account, Ended
from muster_worker.shim_client import Supervised

Call = grpc.aio.StreamStreamCall[api.ServeRequest, api.ServeResponse]

_IUTF8 = 0o40000


class Terminal:
    """It has no shell until `relay`. Whoever makes one must `relay` or `close` it."""

    def __init__(
        self, call: Call, start: api.TerminalStart, account: Account | None, env: Mapping[str, str]
    ) -> None:
        self._call = call
        # For the shim. `streams` must be the first descriptors that go with it.
        self.order = LaunchOrder(
            arguments=list(map(os.fsdecode, start.terminal.command)),
            env={**start.env, **env, "TERM": start.terminal.type or "dumb"},
            python_path="",
            rank_env={},
            store_variable="",
            streams_variable="",
            output="",
            beacon=False,
            rescue="",
        )
        self._is_terminal = start.terminal.HasField("size")
        if self._is_terminal:
            master, slave = os.openpty()
            settings = termios.tcgetattr(slave)
            settings[0] |= _IUTF8  # or a backspace would take one byte of a character
            termios.tcsetattr(slave, termios.TCSANOW, settings)
            _resize(master, start.terminal.size)
            self.streams = [slave, os.dup(slave), os.dup(slave)]
            self._input, self._outputs = os.dup(master), {master: 1}
        else:
            stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
            self.streams = [stdin[0], stdout[1], stderr[1]]
            self._input, self._outputs = stdin[1], {stdout[0]: 1, stderr[0]: 2}
        for fd in (self._input, *self._outputs):
            os.set_blocking(fd, False)
        for fd in self.streams:  # so that the owner can open /dev/stdout
            os.fchown(fd, account["uid"] if account else -1, -1)
        self._open = {*self.streams, self._input, *self._outputs}
        self._end: asyncio.Future[Ended] = asyncio.Future()

    def tell_of_end(self, shim: Supervised) -> None:
        end = shim.end or Ended(event="ended", error="the worker has stopped it")
        # The shim's own log holds only what was said before the shell had its streams.
        if end.get("code") and (said := shim.last_words()):
            end = Ended(event="ended", error=said)
        self._end.set_result(end)

    async def relay(self, shim: Supervised, *unwanted: "asyncio.Future[None]") -> None:
        """From the shim's order until the user has had all output, or has gone."""
        self._close(self.streams)
        tasks = [asyncio.create_task(self._pass_input()), asyncio.create_task(self._pass_output())]
        try:
            # The input ends when the coordinator ends the call, after the last of the output.
            await asyncio.wait([tasks[0], *unwanted], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            if not self._end.done():
                shim.stop(signal.SIGHUP, HANG_UP_GRACE_S)
            self.close()

    def close(self) -> None:
        self._call.cancel()
        self._close(list(self._open))

    def _close(self, fds: Iterable[int]) -> None:
        for fd in self._open.intersection(fds):
            self._open.remove(fd)
            os.close(fd)

    async def _pass_input(self) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError):
            while isinstance(response := await self._call.read(), api.ServeResponse):
                if self._input not in self._open:
                    continue
                if response.input.HasField("size") and self._is_terminal:
                    _resize(self._input, response.input.size)
                elif response.input.end_of_file:
                    self._close([self._input])
                else:
                    await self._write(response.input.data)

    async def _write(self, data: bytes) -> None:
        loop = asyncio.get_running_loop()
        while data and not self._end.done():
            try:
                data = data[os.write(self._input, data) :]
            except BlockingIOError:
                await self._ready([self._input], loop.add_writer, loop.remove_writer)
            except OSError:
                return  # nothing reads it any more

    async def _pass_output(self) -> None:
        loop, outputs = asyncio.get_running_loop(), dict(self._outputs)
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while outputs:
                # A process outside the job may hold a stream, so their end is not waited for.
                last, quiet = self._end.done(), True
                for fd, stream in list(outputs.items()):
                    if data := _read(fd):
                        quiet = False
                        await self._send(api.TerminalOutput(stream=stream, data=data))
                    elif data is not None or last:
                        del outputs[fd]
                if quiet and outputs:
                    await self._ready(list(outputs), loop.add_reader, loop.remove_reader)
            await self._send(_last_word(await asyncio.shield(self._end)))

    async def _send(self, output: api.TerminalOutput) -> None:
        await self._call.write(api.ServeRequest(output=output))

    async def _ready(
        self, fds: list[int], watch: Callable[..., object], unwatch: Callable[[int], object]
    ) -> None:
        """Until one of them is ready, or the shell has ended."""
        ready: asyncio.Future[Ended] = asyncio.Future()
        for fd in fds:
            watch(fd, ready.cancel)
        try:
            await asyncio.wait([ready, self._end], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for fd in fds:
                unwatch(fd)


def _read(fd: int) -> bytes | None:
    """None if nothing is there yet."""
    try:
        return os.read(fd, 1 << 16)
    except BlockingIOError:
        return None
    except OSError:
        return b""  # a pseudo-terminal's way of ending


def _resize(master: int, size: api.WindowSize) -> None:
    rows, columns = min(size.rows, 0xFFFF), min(size.columns, 0xFFFF)
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


def _last_word(end: Ended) -> api.TerminalOutput:
    if (code := end.get("code")) is None or end.get("error"):
        return api.TerminalOutput(error=text.printable(end.get("error") or "it outlived SIGKILL"))
    return api.TerminalOutput(exit_code=code if code >= 0 else 128 - code)
