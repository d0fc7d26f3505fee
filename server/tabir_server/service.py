"""The gRPC service, over mutual TLS. Every connection is served by one event loop, on a thread beside the engine's."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import grpc
from cryptography import x509

from tabir_core.errors import InputError, ProtocolError
from tabir_core.network import channel
from tabir_core.network.frames import Assembler, to_frames
from tabir_core.network.identity import Identity, Peer, certificates_pem, key_pem
from tabir_core.network.message import parse
from tabir_core.storage import writing
from tabir_core.tensors import Layout
from tabir_protos import federation_pb2 as wire
from tabir_server.spool import Spool
from tabir_server.switchboard import NameTakenError, Switchboard
from tabir_server.transport import Exchange

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[bytes, bytes]
Result = TypeVar("Result")

MAX_REPLY_ENVELOPE = 2 << 20
LONGEST_REFUSAL = 1500


class _NotAwaited(Exception):
    """Cuts short an upload that would not count."""


class Service:
    def __init__(self, switchboard: Switchboard, spool_folder: Path) -> None:
        self._switchboard = switchboard
        self._spool_folder = spool_folder

    async def attend(self, request: bytes, context: Context) -> None:
        """Admits a site, then sends it each request that awaits its answer."""
        site, news, loop = await _caller(context), asyncio.Event(), asyncio.get_running_loop()
        try:
            hello = parse(wire.Hello, request)
            line = self._switchboard.connect(site, hello, partial(_ring, loop, news))
        except ProtocolError as error:
            log.warning("Refused %s: %s.", site, _printable(error))
            taken = isinstance(error, NameTakenError)
            await _abort(
                context, grpc.StatusCode.ALREADY_EXISTS if taken else grpc.StatusCode.FAILED_PRECONDITION, error
            )
        try:
            await context.send_initial_metadata([(channel.ADMITTED, "1")])
            sent = hello.holding
            while not line.replaced:
                news.clear()
                sent = await self._send_request(site, sent, context)
                await news.wait()
            await _abort(context, grpc.StatusCode.ABORTED, f"another process has connected as {site}, with this state")
        finally:
            line.closed_at = time.monotonic()

    async def _send_request(self, site: str, sent: str, context: Context) -> str:
        exchange = self._switchboard.exchange
        if exchange is None or site not in exchange.awaited or exchange.id == sent:
            return sent
        for frame in to_frames(exchange.requests[site]):
            await context.write(frame.SerializeToString())
        return exchange.id

    async def answer(self, frames: AsyncIterator[bytes], context: Context) -> bytes:
        site, exchange = await _caller(context), self._switchboard.exchange
        try:
            accepted = exchange is not None and await self._receive(site, exchange, frames)
        except _NotAwaited:
            accepted = False
        except ProtocolError as error:
            await _abort(context, grpc.StatusCode.INVALID_ARGUMENT, error)
        return wire.Ack(outcome=wire.OUTCOME_ACCEPTED if accepted else wire.OUTCOME_NOT_AWAITED).SerializeToString()

    async def _receive(self, site: str, exchange: Exchange, frames: AsyncIterator[bytes]) -> bool:
        def admit(envelope: wire.Envelope, layout: Layout) -> Spool:
            if not exchange.wants(site, envelope):
                raise _NotAwaited
            exchange.check(envelope, layout)
            spool = Spool(layout, self._spool_folder)
            spools.callback(spool.close)
            return spool

        def fail(error: Exception) -> bool:
            """A bad upload ends the site's part in this exchange; a full disk ends the run."""
            if isinstance(error, ProtocolError):
                exchange.refuse(site, error)
            with writing(self._spool_folder):
                raise error

        def submit() -> bool:
            return self._switchboard.exchange is exchange and message is not None and exchange.submit(site, message)

        with ExitStack() as spools:
            assembler, message, chore = Assembler(admit, MAX_REPLY_ENVELOPE), None, submit
            try:
                async for data in frames:
                    if message := assembler.feed(parse(wire.Frame, data)):
                        break
                    if self._switchboard.exchange is not exchange:
                        raise _NotAwaited
                else:
                    return False  # the link was cut; the site will send it all again
            except (ProtocolError, OSError) as error:
                chore = partial(fail, error)
            verdict = self._switchboard.on_engine_thread(chore)
            # The engine may still be reading the spool if the caller hangs up now.
            done_with = spools.pop_all()
            verdict.add_done_callback(lambda _: done_with.close())
        return await asyncio.wrap_future(verdict)


@contextmanager
def serving(service: Service, listen: str, identity: Identity) -> Iterator[int]:
    """Yields the port."""
    channel.split_address(listen, "--listen")
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="tabir-service", daemon=True)
    thread.start()

    def call(coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    try:
        server, port = call(_start(service, listen, identity))
        try:
            yield port
        finally:
            call(_stop(server))
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def _start(service: Service, listen: str, identity: Identity) -> tuple[grpc.aio.Server, int]:
    methods: dict[str, Any] = {
        "Attend": grpc.unary_stream_rpc_method_handler(service.attend),
        "Answer": grpc.stream_unary_rpc_method_handler(service.answer),
    }
    # With so_reuseport, a second coordinator would silently share the port.
    server = grpc.aio.server(options=[*channel.OPTIONS, ("grpc.so_reuseport", 0)])
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(channel.SERVICE, methods)])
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
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


async def _caller(context: Context) -> str:
    """TLS has checked who signed the certificate. This checks that it is a site's."""
    pem, *_ = context.auth_context()["x509_pem_cert"]
    try:
        return Peer.of(x509.load_pem_x509_certificate(pem)).name
    except ProtocolError as error:
        log.warning("Refused a connection: %s.", error)
        await _abort(context, grpc.StatusCode.PERMISSION_DENIED, error)


async def _abort(context: Context, code: grpc.StatusCode, reason: object) -> NoReturn:
    await context.abort(code, _printable(reason))


def _printable(reason: object) -> str:
    """Parts of a refusal come from the peer, and end up in logs and headers."""
    return "".join(c if c.isprintable() else "?" for c in str(reason)[:LONGEST_REFUSAL])


def _ring(loop: asyncio.AbstractEventLoop, news: asyncio.Event) -> None:
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(news.set)
