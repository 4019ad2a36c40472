"""A gateway on a deployment's Redis, and the addresses by which machines join it."""

from benchmarks.rig import TOKENSPOOL, free_port
from tokenspool.tasks.sharing.address import JoinAddress
from tokenspool.tasks.sharing.machines import Machines


def start_gateway(deployment):
    """It has `machines`, and the `address` that it printed."""
    folder = deployment.folder / "data"
    where = ("--share", f"127.0.0.1:{free_port()}", "--data-dir", str(folder))
    gateway = deployment.run(*TOKENSPOOL, "gateway", *where, "--redis-url", deployment.redis_url)
    gateway.machines, gateway.address = Machines(folder), printed_address(gateway)
    return gateway


def printed_address(process):
    return JoinAddress.parse(process.says(r"tokenspool worker --join (\S+)\n")[1])
