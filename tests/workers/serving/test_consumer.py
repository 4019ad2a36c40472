from benchmarks.rig import wait_for
from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.redis.broker import Dispatcher, create_celery


def test_a_message_has_its_worker_claim_that_many_jobs_also_after_an_outage(deployment):
    """Heartbeats find jobs too, so only the claim itself shows that Celery's task has run."""

    def claims_when_told(count):
        with create_celery(RedisAddress.parse(server.url)) as app:
            Dispatcher(app).send([(worker.id, count)])
        commands = (each[3] for each in server.client.execute_command("SLOWLOG", "GET", -1))
        return any(
            each[0] == "FCALL" and "claim" in each[1] and str(count) in each for each in commands
        )

    server = deployment.redis("--slowlog-log-slower-than", "0", "--slowlog-max-len", "10000")
    worker = deployment.scripted_worker()
    wait_for(lambda: claims_when_told(7))
    server.kill(), server.start()
    wait_for(lambda: claims_when_told(5))
