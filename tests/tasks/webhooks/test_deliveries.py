from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.webhooks.deliveries import Deliveries
from tokenspool.tasks.webhooks.webhook import Webhook

WEBHOOK = Webhook("https://receiver.example/hook", "job")


def ended(bench):
    job_id = bench.submit(webhook=WEBHOOK, metadata={"order": 2**63}, retention=10**6)
    bench.store.cancel(job_id)
    return job_id


def test_a_delivery_is_due_once_its_job_ends_and_goes_to_one_taker(bench):
    deliveries, job_id = Deliveries(bench.redis), bench.submit(webhook=WEBHOOK)
    bench.store.cancel(bench.submit())
    assert deliveries.take(9, 20) == []
    bench.store.cancel(job_id)
    [delivery] = deliveries.take(9, 20)
    assert (delivery.id, delivery.status, delivery.webhook) == (job_id, "cancelled", WEBHOOK)
    assert deliveries.take(9, 20) == []
    assert [deliveries.report(delivery, "delivered") for _ in range(2)] == ["delivered", None]
    assert bench.store.get(job_id).webhook["status"] == "delivered"
    assert not [name for name in bench.key_names() if "deliver" in name]


def test_a_try_that_is_never_reported_comes_due_again(bench):
    deliveries = Deliveries(bench.redis)
    ended(bench)
    [lost] = deliveries.take(9, 20)
    bench.redis.advance(21)
    [again] = deliveries.take(9, 20)
    assert (again.attempt, deliveries.report(lost, "failed")) == (2, None)


def test_it_is_tried_for_a_day_and_then_fails(bench):
    deliveries, job_id = Deliveries(bench.redis), ended(bench)
    for _ in range(24):
        [delivery] = deliveries.take(9, 20)
        assert deliveries.report(delivery, "pending", "down", 3600) == "pending"
        assert bench.store.get(job_id).webhook["next_attempt_at"] == bench.redis.now + 3600
        bench.redis.advance(3599)
        assert deliveries.take(9, 20) == []
        bench.redis.advance(1)
    assert deliveries.report(deliveries.take(9, 20)[0], "pending", "down", 3600) == "failed"
    state = bench.store.get(job_id).webhook
    assert (state["status"], state["attempts"], state["last_error"]) == ("failed", 25, "down")


def test_it_outlives_its_job_and_does_not_bring_it_back(bench):
    deliveries, job_id = Deliveries(bench.redis), ended(bench)
    bench.store.delete(job_id)
    [delivery] = deliveries.take(9, 20)
    assert delivery.metadata == {"order": 2**63}
    deliveries.report(delivery, "delivered")
    assert not [name for name in bench.key_names() if job_id in name]


def test_receivers_that_hang_leave_room_for_the_key_s_others_and_for_other_keys(bench):
    def end(owner, url, count=1):
        for _ in range(count):
            bench.store.cancel(bench.submit(Admission(owner), webhook=Webhook(url, "job")))
        due = deliveries.take(99, 20, room=12 - len(hanging))
        hanging.extend(due)
        return len(due)

    deliveries, hanging = Deliveries(bench.redis), []
    assert end("ann", "https://slow.example/1", 13) == 4
    assert end("ann", "https://user:secret@SLOW.example/2") == 0
    assert end("ann", "https://quick.example/") == 1
    assert end("bob", "https://slow.example/1") == 1
    delivered = 0
    while hanging:
        delivered += deliveries.report(hanging.pop(), "delivered") == "delivered"
        hanging += deliveries.take(99, 20, room=12 - len(hanging))
    assert delivered == 16
    assert not [name for name in bench.key_names() if "deliver" in name]
