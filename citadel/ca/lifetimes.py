"""How long a leaf may last, for what its caller asks."""

from dataclasses import dataclass
from datetime import timedelta

from citadel.durations import format_duration
from citadel.errors import InvalidRequest

ISTIOD_LIMIT = timedelta(days=90)
# Stock proxies ask for this, whatever the CA's default is.
_USUAL = timedelta(hours=24)


@dataclass(frozen=True, slots=True)
class Lifetimes:
    """A leaf's lifetime is how long a thief keeps an identity, and how long a root rotation waits."""

    default: timedelta
    chosen_limit: timedelta | None = None
    """MAX_WORKLOAD_CERT_TTL. Without it, long requests are cut."""

    @property
    def limit(self) -> timedelta:
        """A request for more is refused."""
        return ISTIOD_LIMIT if self.chosen_limit is None else self.chosen_limit

    def granted(self, seconds: int, held: timedelta) -> timedelta:
        """`held` is the lifetime of the certificate that the caller renews by, which it may keep."""
        if seconds > self.limit.total_seconds():
            detail = f"{seconds} s is over the longest lifetime, {format_duration(self.limit)}"
            raise InvalidRequest("ttl_too_long", detail, "lower SECRET_TTL, or raise MAX_WORKLOAD_CERT_TTL")
        asked = timedelta(seconds=seconds) if seconds > 0 else self.default
        return asked if self.chosen_limit else min(asked, max(_USUAL, self.default, held))
