"""Celery's Redis transport, over a joined machine's link."""

from kombu.transport import redis

from tokenspool.tasks.sharing.connection import JoinedConnection


class JoinedChannel(redis.Channel):
    connection_class_ssl = JoinedConnection


class JoinedTransport(redis.Transport):
    Channel = JoinedChannel
