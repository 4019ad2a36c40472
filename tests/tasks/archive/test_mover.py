def test_an_api_serves_with_an_archive(deployment, database_url):
    http = deployment.simple("--database-url", database_url, "--archive-after", "0")
    assert http.run("a", max_tokens=2)["status"] == "completed"
    assert "The archive is at" in deployment.first_api.output
