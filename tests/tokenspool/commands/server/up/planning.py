from dataclasses import replace

from tokenspool.commands.server.up.devices import place_workers
from tokenspool.commands.server.up.memory import Claim, divide_memory, estimate_need, must_measure


def plan_workers(plans, gpus, estimate=estimate_need):
    """The settings that `up` gives each worker of these plans."""
    placed = [each for plan in plans for each in place_workers(plan, gpus)]
    measures = must_measure([each.settings for each in placed])
    claims = [
        Claim(p.settings, estimate(p.settings) if measures else None, p.fraction) for p in placed
    ]
    shares = zip(placed, divide_memory(claims, 0.9), strict=True)
    return [replace(plan.settings, memory_fraction=share) for plan, share in shares]
