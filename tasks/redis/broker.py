"""The Celery app, and the messages that have an idle worker claim jobs.

A message names no job, only how many to claim. So the one order is the store's, and a doubled
message is harmless. A lost one costs a moment: the worker's next heartbeat finds the jobs too.
"""

import logging
import ssl
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, urlencode

from celery import Celery
from kombu import Exchange, Queue

from tokenspool.errors import first_line
from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.redis.library import PREFIX

log = logging.getLogger(__name__)

TASK = "tokenspool.generate"

# Pairs of a worker, and the number of jobs that it is to claim besides those whose home it is.
Messages = Iterable[tuple[str, int]]


def queue_of(worker: str) -> Queue:
    # With the default exchange and nothing declared, Redis holds the list and no other key.
    return Queue(f"queue:{worker}", Exchange(""), f"queue:{worker}", no_declare=True)


def create_celery(address: RedisAddress) -> Celery:
    app = Celery("tokenspool", set_as_current=False, fixups=[])
    if address.kind == "joined":
        url = f"redis://{address.shown}"
        app.conf.broker_transport = "tokenspool.tasks.sharing.transport:JoinedTransport"
    else:
        url = celery_url(address, quote(address.options["password"] or "", safe=""), with_tls=False)
    app.conf.update(
        # Not `broker_url`, which CELERY_BROKER_URL would overrule.
        broker_read_url=url,
        broker_write_url=url,
        broker_use_ssl=_tls_of(address),
        broker_transport_options={
            "global_keyprefix": PREFIX,
            "priority_steps": [0],
            "ack_emulation": False,
            # A send fails at once when Redis is away.
            "max_retries": 0,
            "socket_timeout": 2,
            "socket_connect_timeout": 1,
            "health_check_interval": 5,
            **_sentinel_of(address),
        },
        task_publish_retry=False,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        # The store holds the results.
        task_ignore_result=True,
        result_backend_thread_safe=True,  # Otherwise each greenlet would make its own backend.
        # Celery's own handlers could stop the consumer, so `--celery-events` has others.
        worker_enable_remote_control=False,
        accept_content=["json"],
    )
    return app


def celery_url(address: RedisAddress, password: str = "PASSWORD", with_tls: bool = True) -> str:
    """Spell an address as Celery's `--broker` takes it."""
    options = address.options
    user = quote(options["username"] or "", safe="")
    login = f"{user}:{password}@" if options["password"] else f"{user}@" if user else ""
    if address.kind == "unix":
        database = f"?virtual_host={options['db']}" if options["db"] else ""
        return f"redis+socket://{login}{quote(address.path)}{database}"
    query = f"?{urlencode(address.tls)}" if address.tls and with_tls else ""
    places = [(f"[{host}]" if ":" in host else host, port) for host, port in address.hosts]
    return ";".join(
        f"{address.kind}://{login}{host}:{port}/{options['db']}{query}" for host, port in places
    )


def _tls_of(address: RedisAddress) -> dict[str, Any] | None:
    if address.kind == "joined":
        return address.options | {"protocol": 2}  # Kombu gives them to each connection.
    if not (tls := address.tls):
        return None
    return tls | {"ssl_cert_reqs": ssl.VerifyMode[f"CERT_{tls['ssl_cert_reqs'].upper()}"]}


def _sentinel_of(address: RedisAddress) -> dict[str, Any]:
    if address.kind != "sentinel":
        return {}
    login = {part: address.options.get(f"sentinel_{part}") for part in ("username", "password")}
    return {"master_name": address.path, "sentinel_kwargs": login | {"socket_timeout": 1}}


class Dispatcher:
    def __init__(self, app: Celery):
        self._app: Any = app

    def send(self, messages: Messages) -> None:
        """Send messages. It never raises, since heartbeats make up for lost ones."""
        try:
            for worker, count in messages:
                options = {"queue": queue_of(worker), "declare": [], "ignore_result": True}
                self._app.send_task(TASK, (count,), **options)
        except Exception as error:
            log.debug("A Celery message was not sent: %s", first_line(error))
