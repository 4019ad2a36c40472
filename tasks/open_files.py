"""Raising a process's limit on open files, which many systems set to 1,024."""

import contextlib
import resource


def allow_files(wanted: int) -> int:
    """Raise the limit to `wanted`, as far as the system allows, and return what it is then."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    possible = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, possible), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
