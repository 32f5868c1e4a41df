"""Port forwarding to a pod's loopback port, through the API server."""

import socket
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import anyio
from anyio.abc import UNIXSocketStream

from mkgc.kube.client import Client
from mkgc.kube.errors import ClusterError
from mkgc.kube.resource import PODS
from mkgc.text import truncate

PROTOCOL = "v4.channel.k8s.io"
# Each message starts with its channel, and each channel starts with the port in two bytes.
_DATA_CHANNEL, _ERROR_CHANNEL = b"\x00", b"\x01"


async def forward_port[T](
    client: Client, namespace: str, pod: str, port: int, use_socket: Callable[[socket.socket], T]
) -> T:
    """Run `use_socket` in a thread, with a socket connected to `port`. No local port is opened."""
    local_socket, tunnel_socket = socket.socketpair()
    error_output = bytearray()
    with local_socket:
        async with (
            await UNIXSocketStream.from_socket(tunnel_socket) as stream,
            client.open_websocket(
                f"{PODS.path(namespace, pod)}/portforward?ports={port}", PROTOCOL
            ) as tunnel,
            anyio.create_task_group() as group,
        ):
            group.start_soon(_copy_from_pod, tunnel, stream, error_output)
            group.start_soon(_copy_to_pod, stream, tunnel)
            try:
                return await anyio.to_thread.run_sync(use_socket, local_socket, abandon_on_cancel=True)
            except Exception as error:
                # Raised outside the task group, which would wrap it in an ExceptionGroup.
                failure = error
            finally:
                group.cancel_scope.cancel()
    if error_output[2:]:
        raise ClusterError(
            f"the kubelet reported: {truncate(error_output[2:].decode(errors='replace'), 500)}"
        )
    raise failure


async def _copy_from_pod(
    tunnel: aiohttp.ClientWebSocketResponse, stream: UNIXSocketStream, error_output: bytearray
) -> None:
    port_bytes_left = 2
    with suppress(anyio.BrokenResourceError, aiohttp.ClientError, OSError):
        async for message in tunnel:
            if message.type != aiohttp.WSMsgType.BINARY:
                break
            channel, data = message.data[:1], message.data[1:]
            if channel == _ERROR_CHANNEL:
                error_output += data
                if error_output[2:]:
                    break
            elif channel == _DATA_CHANNEL:
                data, port_bytes_left = data[port_bytes_left:], max(port_bytes_left - len(data), 0)
                await stream.send(data)
    with suppress(OSError):
        await stream.send_eof()


async def _copy_to_pod(stream: UNIXSocketStream, tunnel: aiohttp.ClientWebSocketResponse) -> None:
    with suppress(anyio.BrokenResourceError, aiohttp.ClientError, OSError):
        async for data in stream:
            await tunnel.send_bytes(_DATA_CHANNEL + data)
