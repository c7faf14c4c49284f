"""The flags that say what is written into the cluster."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from citadel.server.publishing import PublishSettings


@dataclass(frozen=True)
class PublishOptions:
    def settings(self) -> "PublishSettings | None":
        """None unless --publish is given."""
        return None
