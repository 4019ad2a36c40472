"""The classifier alone. Nothing here opens a socket."""

from ipaddress import ip_address

import pytest

from tokenspool.cli import parser_for
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.webhooks.webhook import parse_allowed_target
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.relay.webhooks.guard import is_public, permits, webhook_for
from tokenspool.web.relay.webhooks.sender import pause_after

SIGNING = ApiSettings(webhook_secret="secret")
NOT_PUBLIC = """
    127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1
    192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 168.63.129.16 :: ::1 fe80::1 fe80::1%eth0
    fd00::1 fec0::1 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1
"""


def test_only_public_addresses_are_public():
    assert not [each for each in NOT_PUBLIC.split() if is_public(ip_address(each))]
    public = ("93.184.216.34", "2606:4700::1111", "::ffff:93.184.216.34", "64:ff9b::93.184.216.34")
    assert all(is_public(ip_address(each)) for each in public)


def test_the_operator_allows_a_name_an_address_a_network_or_the_default_url():
    allowed = tuple(map(parse_allowed_target, ("Hooks.Internal", "10.0.0.1", "10.1.0.0/16")))
    settings = ApiSettings(webhook_allow=allowed, webhook_secret="s", webhook_url="http://own/a")
    verdicts = {
        ("http://hooks.internal./a", "10.9.9.9"): True,
        ("http://other/", "10.0.0.1"): True,
        ("http://other/", "::ffff:10.1.2.3"): True,
        ("http://own/a", "10.9.9.9"): True,
        ("http://own/b", "10.9.9.9"): False,
        ("http://other/", "10.0.0.2"): False,
        ("http://hooks.internal@other/", "10.9.9.9"): False,
        ("http://hooks.internal.other/", "10.9.9.9"): False,
    }
    assert {(url, a): permits(settings, url, ip_address(a)) for url, a in verdicts} == verdicts


@pytest.mark.parametrize("host", ["localhost", "a.localhost.", "127.1", "2130706433", "[::1]"])
def test_a_url_that_is_plainly_private_is_refused_at_submit(host):
    with pytest.raises(ApiError, match="--webhook-allow"):
        webhook_for(f"http://{host}/hook", "job", SIGNING)


@pytest.mark.parametrize(
    "url",
    [7, "a.example", "ftp://a.example", "http://", "http://a:b/", "http://a/\r\n", "http://a..b/"],
)
def test_what_is_no_http_url_is_refused(url):
    with pytest.raises(ApiError, match="webhook_url: "):
        webhook_for(url, "job", SIGNING)


def test_nothing_is_sent_unsigned():
    assert webhook_for("https://bücher.example/ü", "job", SIGNING)
    with pytest.raises(ApiError, match="--webhook-secret"):
        webhook_for("https://a.example/", "job", ApiSettings())
    with pytest.raises(StartError, match="--webhook-secret"):
        ApiSettings(webhook_url="https://a.example/")


@pytest.mark.parametrize("option", ["--webhook-secret=whsec_!", "--webhook-allow=http://a"])
def test_a_setting_that_cannot_work_stops_the_start(option):
    with pytest.raises(StartError, match=option.partition("=")[0]):
        parser_for("api").parse_args([option])


def test_pauses_grow_to_an_hour():
    pauses = [pause_after(attempt) for attempt in range(1, 13)]
    assert pauses == sorted(pauses)
    assert pauses[0] <= 1 < 2800 < pause_after(5000) <= 3600
