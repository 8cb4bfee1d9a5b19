"""Every use of a dependency's insides. Each has no public route, and names the test that fails without it.

This module imports no dependency at its top, so that any install can load it.
"""

import signal
from collections.abc import Callable
from typing import Any


def hide_numpy() -> None:
    """chDB installs NumPy and pandas, and Arrow has no switch against loading them, which takes half a second.

    They must seem not to be installed: psycopg takes a None in `sys.modules` for the module.
    See `test_a_command_that_stores_events_loads_neither_numpy_nor_pandas`.
    """
    import sys
    from importlib.machinery import ModuleSpec, PathFinder

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            return None if fullname in ("numpy", "pandas") else super().find_spec(fullname, path, target)

    sys.meta_path[:] = [Finder if finder is PathFinder else finder for finder in sys.meta_path]


def watch_kafka_bootstrap(config: dict[str, Any], on_failure: Callable[[Exception], None]) -> Any:
    """A network client for kafka-python's `kafka_client` option, which reports each failed attempt to bootstrap.

    kafka-python raises a timeout whatever the cause was: a wrong password, an unknown certificate or a closed port.
    See `test_a_wrong_password_or_an_unknown_certificate_is_named_and_events_wait`.
    """
    from kafka.net.compat import KafkaNetClient
    from kafka.net.manager import KafkaConnectionManager
    from kafka.net.selector import NetworkSelector

    class Manager(KafkaConnectionManager):  # type: ignore[misc]
        def get_connection(self, *arguments: Any, **options: Any) -> Any:
            connection = super().get_connection(*arguments, **options)
            if not self.bootstrapped:
                connection.init_future.add_errback(on_failure)
            return connection

    selector = NetworkSelector(**config)
    return KafkaNetClient(selector, Manager(selector, **config), **config)


def keep_kafka_producer_open_at_exit(producer: Any) -> None:
    """The producer's own exit hook runs before the limiter's, so the process's last events would stay in its spool.

    See `test_a_process_that_exits_delivers_its_last_events_to_kafka`.
    """
    producer._unregister_cleanup()


def resume_kafka_rejoin(consumer: Any) -> None:
    """kafka-python forgets a rejoin that a change of metadata began and that outlasted its poll, and reads no more.

    See `test_a_rebalance_that_outlasts_its_poll_is_finished`.
    """
    if consumer._coordinator.rejoining:
        consumer._coordinator.request_rejoin()


def after_uvicorn_shutdown(action: Callable[[], None]) -> None:
    """uvicorn ends its process by a signal, so `atexit` never runs, and only a middleware hears of the lifespan.

    Its server is the owner of the SIGTERM handler. See `test_uvicorn_s_shutdown_loses_nothing_without_the_middleware`.
    """
    import asyncio

    server: Any = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    is_uvicorn = any(kind.__module__ == "uvicorn.server" for kind in type(server).__mro__)
    if is_uvicorn and "shutdown" not in vars(server):
        shut_down = server.shutdown

        async def shut_down_and_act(*arguments: Any, **options: Any) -> None:
            await shut_down(*arguments, **options)
            await asyncio.to_thread(action)

        server.shutdown = shut_down_and_act


def uvicorn_socket_peer(receive: Any) -> str | None:
    """The other end of uvicorn's socket: empty for a Unix socket, None where other middleware has hidden it.

    By default uvicorn replaces a local proxy's address by one that the proxy forwarded, and keeps no record of that.
    See `test_identity_headers_need_the_socket_s_peer_to_be_the_proxy`.
    """
    transport = getattr(getattr(receive, "__self__", None), "transport", None)
    if transport is None:
        return None
    peer = transport.get_extra_info("peername")
    return str(peer[0]) if isinstance(peer, tuple) else ""


def add_starlette_exception_handler(scope: Any, kind: type[Exception], handler: Callable[..., Any]) -> None:
    """An application takes no new handler once it runs, and a dependency can choose its refusal's body in no other way.

    See `test_the_dependency_limits_one_route`.
    """
    handlers, _ = scope.get("starlette.exception_handlers", ({}, {}))
    handlers.setdefault(kind, handler)


def wrap_starlette_send(request: Any, wrap: Callable[[Any], Any]) -> bool:
    """Pass this request's response through `wrap(send)`, and say whether that could be arranged.

    FastAPI drops a dependency's headers when the route raises or returns a `Response`, and shows it neither. The
    `send` that a request holds is a closure, made for it alone, over the next one.
    See `test_the_dependency_alone_puts_its_headers_on_every_response`.
    """
    send = getattr(request, "_send", None)
    names = getattr(getattr(send, "__code__", None), "co_freevars", ())
    if send is None or "send" not in names:
        return False
    cell = send.__closure__[names.index("send")]
    cell.cell_contents = wrap(cell.cell_contents)
    return True


def guard_kafka_fetches(consumer: Any, guard: Callable[[Any, int], Any]) -> None:
    """Has the consumer read each fetch's batches through `guard(records, offset)`.

    kafka-python raises for a batch that it cannot read, without saying where it is or where the next begins.
    See `test_a_batch_that_cannot_be_read_is_set_aside_and_its_partition_goes_on`.
    """
    unguarded = consumer._fetcher.PartitionRecords
    consumer._fetcher.PartitionRecords = lambda offset, partition, records, **options: unguarded(
        offset, partition, guard(records, offset), **options
    )


def decompress_kafka_batch(batch: Any, decompress: Callable[[bytes], bytearray]) -> None:
    """kafka-python would decompress a batch whole, to any size.

    See `test_a_batch_that_cannot_be_read_is_set_aside_and_its_partition_goes_on`.
    """
    batch._buffer, batch._pos, batch._decompressed = decompress(bytes(batch._buffer[batch._pos :])), 0, True
