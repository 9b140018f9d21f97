"""The profile handler for a coordinator that sends each stage as a request of its own."""

from collections.abc import Callable, Sequence

import epp
from epp.experimental import Stage


class HeaderProfileHandler(epp.ProfileHandler):
    """Runs the one profile that a request header names. A config's only profile runs whatever the header says."""

    type_name = "header-profile-handler"

    class Params(epp.Params):
        header_name: str = "EPP-Profile"
        """The header. A request that names no configured profile in it gets 429, as from the Go picker."""
        default_profile: str = "decode"
        """The profile for a request without it."""

    params: Params

    def setup(self) -> None:
        self._header = self.params.header_name.strip().lower() or "epp-profile"
        self._default = self.params.default_profile.strip() or "decode"

    def stage_of(self, profile: str) -> Stage:
        return Stage.SERVE

    def schedule(self, request: epp.Request, run: Callable[[str], Sequence[epp.Endpoint]]) -> str:
        names = self.context.profile_names
        profile = names[0] if len(names) == 1 else request.headers.get(self._header, "").strip() or self._default
        if profile not in names:
            raise epp.Reject(f"the header {self._header} must name one of the profiles {', '.join(names)}", 429)
        run(profile)
        return profile
