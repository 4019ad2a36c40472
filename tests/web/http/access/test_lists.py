def test_an_admin_lists_a_keys_jobs_by_its_name_or_id_and_anyone_by_model_and_priority(
    locked, user
):
    alice, bob = user(), user()
    low, usual = (alice.run("a", max_tokens=1, priority=each) for each in ("low", "normal"))
    bob.run("a", max_tokens=1, priority="low")

    def listed(http, **query):
        return [job["id"] for job in http.get("/v1/jobs", params=query).json()["data"]]

    both = [usual["id"], low["id"]]
    assert listed(locked.admin, owner=alice.key.name) == both
    assert listed(locked.admin, owner=alice.key.id, priority="low") == [low["id"]]
    assert listed(alice, model=low["model"]) == both
    assert listed(alice, model="another") == listed(alice, priority="high") == []
    assert listed(bob, search=low["id"]) == []
    assert alice.get("/v1/jobs", params={"owner": bob.key.name}).status_code == 403
    assert locked.admin.get("/v1/jobs?owner=nobody").json()["error"]["param"] == "owner"
