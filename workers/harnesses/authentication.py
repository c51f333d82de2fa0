"""ACP's authentication: signs in by the config's `auth_method`, and explains an agent's demand for it."""

from typing import Any

from ...schemas.encoding import dig
from ..failures import AgentNotAuthenticated
from ..redaction import head
from .connection import Connection

AUTH_REQUIRED = -32000


class Authentication:
    def __init__(self, connection: Connection, method: str | None) -> None:
        self._connection, self._method = connection, method
        self._usable: dict[str, Any] = {}
        """The name of each method that `authenticate` can take, by its id."""
        self._interactive: list[str] = []

    def read_methods(self, advertised: Any) -> None:
        """Take the `authMethods` of the agent's answer to `initialize`."""
        methods = [it for it in advertised if isinstance(dig(it, "id"), str)] if isinstance(advertised, list) else []
        # A "terminal" method is a program for a person to use. ACP does not allow it in `authenticate`.
        self._usable = {it["id"]: it.get("name") for it in methods if it.get("type") != "terminal"}
        self._interactive = [it["id"] for it in methods if it.get("type") == "terminal"]

    async def sign_in(self) -> None:
        """Send `authenticate`, if the config names a method. Raises AgentNotAuthenticated."""
        if self._method is None:
            return
        if self._method not in self._usable:
            raise AgentNotAuthenticated(f"harness.auth_method cannot be {self._method!r}; {self._choices()}")
        response = await self._connection.response(
            self._connection.send_request("authenticate", {"methodId": self._method})
        )
        if response.get("error") is not None:
            raise AgentNotAuthenticated(
                f"the agent could not sign in by {self._method!r}; pass what that needs in harness.forward_env, or "
                f"{self._choices()}. In full, {self._connection.describe_error('authenticate', response)}"
            )

    def raise_if_demanded(self, method: str, response: dict[str, Any]) -> None:
        """Raise AgentNotAuthenticated if the response to `method` is ACP's error for a missing authentication."""
        if dig(response, "error", "code") != AUTH_REQUIRED:
            return
        # JSON-RPC libraries use the same code for any server error, so look for a second sign.
        if not (self._usable or self._interactive or "auth" in str(dig(response, "error", "message")).lower()):
            return
        problem = (
            f"the agent demands authentication even after signing in by {self._method!r}"
            if self._method
            else "the agent demands authentication"
        )
        raise AgentNotAuthenticated(
            f"{problem}; {self._choices()}. In full, {self._connection.describe_error(method, response)}"
        )

    def _choices(self) -> str:
        if self._usable:
            listed = ", ".join(f"{key!r} ({name})" if name else repr(key) for key, name in self._usable.items())
            return f"set harness.auth_method to one of {head(listed, 2000)}"
        offers = "the agent offers no method"
        if self._interactive:
            offers = f"the agent offers only {head(', '.join(map(repr, self._interactive)), 2000)}, for a terminal"
        return f"{offers}, so leave harness.auth_method unset, and pass any key that it needs in harness.forward_env"
