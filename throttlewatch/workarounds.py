"""Every use of a dependency's insides. Each has no public route, and names the test that fails without it.

This module imports no dependency at its top, so that any install can load it.
"""

from collections.abc import Callable
from typing import Any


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
