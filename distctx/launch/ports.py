"""A port for a job whose launcher gives none."""

import hashlib

# Above the usual services, and below the kernel's ephemeral ports and torch's 29400 and 29500.
_FIRST, _COUNT = 15000, 14000


def port_for_job(job_id: str, attempt: int = 0) -> int:
    """The same port on every rank of a job, and probably another for any other job."""
    digest = hashlib.sha256(f"{job_id}/{attempt}".encode(errors="replace")).digest()
    return _FIRST + int.from_bytes(digest[:4], "big") % _COUNT
