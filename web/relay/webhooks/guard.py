"""Where a webhook may go. A caller's URL must not become a way into the server's own network."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network

from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.view import is_response
from tokenspool.tasks.webhooks.webhook import Webhook, split_url
from tokenspool.web.http.request.errors import invalid, quoted

Address = IPv4Address | IPv6Address

NAT64 = IPv6Network("64:ff9b::/96")
# Python calls these global, in some versions or in all. The last is Azure's host agent.
ALSO_PRIVATE = [ip_network(each) for each in ("192.0.0.0/24", "fec0::/10", "168.63.129.16/32")]
ADVICE = "The operator can allow it with --webhook-allow."


def is_public(address: Address) -> bool:
    address = _unwrapped(address)
    special = address.is_multicast or address.is_reserved
    return address.is_global and not special and not any(address in n for n in ALSO_PRIVATE)


def _unwrapped(address: Address) -> Address:
    """Return the IPv4 address that an IPv6 one stands for, or else the address itself."""
    if isinstance(address, IPv4Address):
        return address
    if address in NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def permits(settings: ApiSettings, url: str, address: Address) -> bool:
    """Tell whether a delivery to this URL may connect to this address."""
    # The operator chose the default URL.
    if is_public(address) or url == settings.webhook_url:
        return True
    return is_listed(settings.webhook_allow, url, address)


def is_listed(targets: Sequence[str], url: str, address: Address) -> bool:
    """Tell whether these hosts and networks have the URL's host, or this address of it."""
    networks = [ip_network(each) for each in targets if "/" in each]
    return _host(url) in targets or any(_unwrapped(address) in n for n in networks)


def webhook_for(url: object, kind: str, settings: ApiSettings) -> Webhook | None:
    """Check a request's `webhook_url`, and return its Webhook, or None if there is no URL.

    What can be told from the URL is refused now. A name is checked at each delivery.
    """
    if url is None or url == "":
        return None
    if not isinstance(url, str):
        raise invalid("webhook_url", f"webhook_url: it must be a string, not {quoted(url)}.")
    try:
        addresses = _known_addresses(_host(url))
    except ValueError as error:
        raise invalid("webhook_url", f"webhook_url: {str(error)[:200]}.") from error
    if addresses and not any(permits(settings, url, address) for address in addresses):
        message = f"webhook_url: {quoted(_host(url))} is not a public address. {ADVICE}"
        raise invalid("webhook_url", message, "webhook_url_not_allowed")
    if not settings.webhook_secret:
        message = "This server cannot sign webhooks. The operator must set --webhook-secret."
        raise invalid("webhook_url", message, "webhooks_not_configured")
    return Webhook(url, kind)


def with_webhook(jobs: Sequence[NewJob], url: object, settings: ApiSettings) -> list[NewJob]:
    kind = "response" if is_response(jobs[0].view) else "job"
    webhook = webhook_for(url, kind, settings)
    return [replace(job, webhook=webhook) for job in jobs] if webhook else list(jobs)


def _host(url: str) -> str:
    return (split_url(url).hostname or "").rstrip(".")


def _known_addresses(host: str) -> list[Address]:
    if host == "localhost" or host.endswith(".localhost"):
        return [ip_address("127.0.0.1"), ip_address("::1")]
    with suppress(OSError):
        # It also reads the forms 127.1, 0x7f.0.0.1 and 2130706433.
        return [IPv4Address(socket.inet_aton(host))]
    return [ip_address(host)] if ":" in host else []
