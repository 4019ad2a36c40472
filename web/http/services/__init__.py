"""What the routes of one API process share."""

from typing import TYPE_CHECKING

from flask import current_app

from tokenspool.tasks.archive.store import Archive
from tokenspool.tasks.batches.files import Files
from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.jobs.reaper import start_reaper
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.keys.store import REFRESH_EVERY
from tokenspool.tasks.models.on_demand import OnDemand
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.pacing import set_pacer
from tokenspool.tasks.periodic import repeat
from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.redis.broker import Dispatcher, create_celery
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.web.http.request.time_slices import TimeSlices
from tokenspool.web.http.services.combining import combined
from tokenspool.web.http.services.heartbeat import REPORT_EVERY, ApiHeartbeat
from tokenspool.web.http.services.images import ImageReader
from tokenspool.web.http.services.keyring import Keyring
from tokenspool.web.http.services.models import Models
from tokenspool.web.http.services.storage import LOOK_EVERY, StorageWatch
from tokenspool.web.http.services.tracing import create_tracer
from tokenspool.web.relay.relay import Relay

if TYPE_CHECKING:
    from tokenspool.tasks.archive.database import Database
    from tokenspool.tasks.archive.mover import ApiMover


class Services:
    def __init__(self, settings: ApiSettings, archive_id: str = ""):
        address = RedisAddress.parse(settings.redis_url)
        self.settings = settings
        self.redis = RedisClient.to(address, settings.lease)
        self.redis.disk = settings.redis_disk
        self.database: Database | None = None
        self.mover: ApiMover | None = None
        if settings.database_url:
            from tokenspool.tasks.archive import database, mover  # SQLAlchemy is slow to import.

            self.database = database.Database(settings.database_url, archive_id)
            self.mover = mover.ApiMover(self.redis, self.database, settings)
        self.dispatcher = Dispatcher(create_celery(address))
        archive = Archive(self.redis, self.database)
        self.store = Store(self.redis, self.dispatcher.send, combined, archive)
        self.files = Files(self.redis, archive)
        self.registry = Registry(self.redis)
        self.on_demand = OnDemand(self.redis)
        self.keyring = Keyring(self.redis, settings)
        self.models = Models(
            self.registry,
            ImageReader(self.redis, settings, archive),
            lambda owner: self.keyring.key_of(owner).models,
        )
        self.relay = Relay(self.redis, self.store)
        self.tracer = create_tracer(self.redis)
        self.heartbeat = ApiHeartbeat(self.redis, self.relay)

    def start(self) -> None:
        """Start what runs between requests."""
        set_pacer(TimeSlices())
        self.relay.start()
        repeat(self.keyring.refresh, REFRESH_EVERY)
        repeat(self.heartbeat.report, REPORT_EVERY)
        repeat(StorageWatch(self.redis, self.settings).look, LOOK_EVERY)
        if names := self.settings.expect_model:
            repeat(lambda: self.registry.expect(names), REPORT_EVERY)
        if (self.settings.api_processes or 1) > 1:  # A probe of /ready reaches only one of them.
            repeat(self.models.preload, REPORT_EVERY)
        if self.tracer:
            self.tracer.start()
        start_reaper(self.redis, self.dispatcher)
        if self.mover:
            repeat(self.mover.look, self.mover.pause, pause_after_error=1)


def services() -> Services:
    found: Services = current_app.extensions["tokenspool"]
    return found
