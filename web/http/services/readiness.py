"""Whether a job that was sent to this process now would run, and if not, why."""

from tokenspool.tasks.models.catalog import Listing
from tokenspool.tasks.monitoring.readiness import read_readiness
from tokenspool.tasks.periodic import failing_tasks
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.services import Services


def ready_models(services: Services) -> list[Listing]:
    """Return the models that have a worker or get one on demand, or raise why no job can run."""
    readiness = read_readiness(services.redis)
    if readiness.no_room:
        raise readiness.no_room
    if failing := failing_tasks():
        message = f"This API process keeps failing in {', '.join(failing)}. Its log has the cause."
        raise ApiError(503, "internal_error", message)
    catalog = services.registry.catalog()
    if served := [each for each in catalog.ranked() if catalog.is_served(each.name)]:
        return served
    causes = {f" A worker of {w.model} is not ready: {w.cause}." for w in readiness.troubled}
    raise ApiError(503, "no_worker", "No worker is up." + "".join(sorted(causes)))
