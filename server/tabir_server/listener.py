"""The gRPC server, over mutual TLS. One event loop serves every connection, on a thread beside the engine's."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tabir_core.errors import InputError
from tabir_core.network import channel
from tabir_core.network.identity import Identity
from tabir_core.network.pem import certificates_pem, key_pem
from tabir_server import limits
from tabir_server.service import Service

Result = TypeVar("Result")

OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second coordinator would silently share the port
    ("grpc.max_concurrent_streams", limits.STREAMS_A_CONNECTION),
    # Or calls that have ended would count too, until Python's garbage collector happened to free them.
    ("grpc.http.overload_protection", 0),
    # Left to itself, gRPC buffers ever more for an upload that waits its turn.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", limits.UPLOAD_WINDOW),
    ("grpc.server_handshake_timeout_ms", 30_000),
]


@contextmanager
def serving(service: Service, listen: str, identity: Identity) -> Iterator[int]:
    """Serves on the address `listen` for the duration of the block, and yields the port that was bound."""
    channel.split_address(listen, "--listen")
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="tabir-service", daemon=True)
    thread.start()

    def call(coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    with ExitStack() as ending:  # in reverse order
        ending.callback(loop.close)
        ending.callback(thread.join)
        ending.callback(loop.call_soon_threadsafe, loop.stop)
        server, port = call(_start(service, listen, identity))
        ending.callback(lambda: call(_stop(server)))
        yield port


async def _start(service: Service, listen: str, identity: Identity) -> tuple[grpc.aio.Server, int]:
    methods: dict[str, Any] = {
        "Attend": grpc.unary_stream_rpc_method_handler(service.attend),
        "Answer": grpc.stream_unary_rpc_method_handler(service.answer),
    }
    server = grpc.aio.server(options=[*channel.OPTIONS, *OPTIONS])
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(channel.SERVICE, methods)])
    checks = health.aio.HealthServicer()
    await checks.set(channel.SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    own = (key_pem(identity.key), certificates_pem(identity.chain))
    credentials = grpc.ssl_server_credentials([own], certificates_pem(identity.authority), require_client_auth=True)
    try:
        port = server.add_secure_port(listen, credentials)
    except RuntimeError:
        raise InputError(
            f"Cannot listen on {listen}: the port is taken, or that is not this machine's address."
        ) from None
    await server.start()
    return server, port


async def _stop(server: grpc.aio.Server) -> None:
    await server.stop(grace=0.2)  # long enough for the last acknowledgements to leave
    # gRPC ends its calls' tasks itself, and prints a traceback for one that is cancelled for it.
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in (await asyncio.wait(others, timeout=5))[1]:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
