"""What the log says about the parts of requests that are ignored. It says each thing once."""

from collections.abc import Iterable

from ..log import log

MAX_LOGGED_FIELDS = 64  # clients choose their names


class Notices:
    def __init__(self) -> None:
        self._said: set[str] = set()
        self._logged_fields: set[str] = set()

    def unknown_fields(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._logged_fields:
                continue
            if len(self._logged_fields) >= MAX_LOGGED_FIELDS:
                self.warn("requests have more unknown fields, which only their X-Ignored-Fields headers name")
                break
            self._logged_fields.add(name)
            self.warn(f"requests have the unknown field `{name}`, which is ignored")

    def ignore(self, what: str) -> None:
        """For what would change the output, but whose refusal would lock a client out."""
        self.warn(f"requests ask for {what}, which is ignored")

    def warn(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning("%s; this is said only once", warning)
