"""What an agent can reach from its box: its model, the task's MCP servers, and its environment variables."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from ...configs.run import WireRunConfig
from ...schemas.encoding import encode
from ...schemas.trace import Turn, WireTrace
from ..clock import AgentClock
from ..failures import AgentGaveUp, ContextExceeded, Failure, ProviderUnavailable
from ..gateway.endpoints.outages import is_excused, is_silence_excused
from ..gateway.endpoints.pool import Origin
from ..gateway.journal import SeatJournal
from ..gateway.route import Route
from ..gateway.server import Gateway
from ..gateway.tool_route import ToolRoute
from ..recording import Events
from ..redaction import Redactor, read_variable
from ..runtimes.base import Runtime
from .agent import BaseAgent
from .stdio_servers import describe_stdio_server


def _names_of(box: Runtime, origin: str) -> list[str]:
    """Return what differs between two boxes for the same task, and may be in a prompt or a tool's output."""
    # Claude Code names a project's folder after the workspace, with a hyphen for all but letters and digits.
    as_one_word = re.sub("[^A-Za-z0-9]", "-", box.workspace)
    root = posixpath.commonpath([box.workspace, box.home])
    return [box.workspace, box.home, root, as_one_word, box.id, origin.partition("://")[2]]


class Access:
    """One seat's routes through the gateway. It opens and closes them, and reports their failures and records."""

    def __init__(
        self,
        config: WireRunConfig,
        gateway: Gateway,
        events: Events,
        redactor: Redactor,
        origin: Origin,
        open_journal: Callable[[list[str]], SeatJournal] | None = None,
    ) -> None:
        """`open_journal` gives the seat's journal, for the paths and addresses of its box."""
        self._open_journal = open_journal
        self.clock = AgentClock()
        self._origin = origin._replace(clock=self.clock)
        self.route: Route | None = None
        self._config, self._gateway, self._events, self._redactor = config, gateway, events, redactor
        self._servers = config.taskset.mcp_servers or {}
        self._tools: ToolRoute | None = None
        self._env: dict[str, str] = {}
        self._only_relays = False

    async def open(self, agent: BaseAgent, session_id: str) -> None:
        """Read the secrets and open the routes. Raises NotInstalled for a variable that is not set."""
        forwarded = agent.forwarded_env()
        self._redactor.add(forwarded.values())
        self._redactor.add(read_variable(name, "forward_env") for name in self._config.taskset.forward_env or ())
        self._env = agent.config.harness.env | forwarded
        self._only_relays = agent.harness.only_relays
        if agent.config.model:
            self.route = await self._gateway.open_route(
                agent.config, self._config.gateway, self._events, session_id, self._origin
            )
            self._redactor.add_short_lived(self.route.secret)
            self._redactor.add(self.route.provider.secrets)
        if any(server.url for server in self._servers.values()):
            self._tools = self._gateway.open_tool_route(self._servers)
            self._redactor.add_short_lived(self._tools.secret)
            self._redactor.add(self._tools.keys.values())

    async def environment(self, box: Runtime) -> dict[str, str]:
        if not self.route:
            return dict(self._env)
        origin = await box.reach(self._gateway)
        if self._open_journal and not self.route.journal:
            self.route.journal = self._open_journal(_names_of(box, origin))
        return self._env | self.route.environment(origin)

    async def mcp_servers(self, box: Runtime) -> list[dict[str, Any]]:
        """Return the task's MCP servers in the form that ACP's `session/new` takes."""
        servers = []
        for name, server in self._servers.items():
            if server.url and self._tools:
                url = self._tools.url(await box.reach(self._gateway), name)
                servers.append({"type": "http", "name": name, "url": url, "headers": []})
            else:
                servers.append(await describe_stdio_server(box, name, server))
        return servers

    def correct_reply(self, turn: Turn) -> None:
        """Take what a failed model call caused out of the reply, so that the model's answer is what is judged.

        An agent with `Harness.only_relays` may reply with a notice such as "API Error: 400" when a budget or the
        context window runs out, or when the model's last answer is empty. It may also add notices of its retries.
        """
        if not self.route:
            return
        outcome, answer = self.route.outcome, self.route.outcome.last_main_answer
        turn.reply = outcome.without_broken_text(turn.reply)
        if not self._only_relays:
            return
        if outcome.broken_texts and not outcome.failure and (within := outcome.answer_within(turn.reply)):
            turn.reply = within
        elif not outcome.is_from_model(turn.reply) and (
            self.route.budget.spent or isinstance(outcome.failure, ContextExceeded) or answer == ""
        ):
            turn.reply = answer or ""

    def end_turn(self, started: float, reply: str) -> None:
        if self.route:
            self.route.end_turn(started, reply)

    def start_over(self) -> str | None:
        """Get ready for a new agent, which shares the last one's budgets. Return one that is used up, if any."""
        if not self.route:
            return None
        self.route.start_over()
        return self.route.budget.spent if self.route.budget.refusal() else None

    def time_out(self, budget: float) -> None:
        if self.route:
            self.route.time_out(budget)
        if self._tools:
            self._tools.time_out(budget)

    def raise_if_held(self) -> None:
        """Raise the failure of a held or stopped call, for which the rollout runs again. Call it if the agent fails."""
        if self.route:
            self.route.abandon_held_calls()
            if (failure := self.route.outcome.failure) and failure.remedy == "rerun":
                raise failure

    async def explain(self, failure: ProviderUnavailable) -> Failure:
        """Return AgentGaveUp if the call that failed the turn met an outage, and else the failure itself."""
        if failure.remedy != "rerun" and self.route and await is_excused(self.route.caller, failure):
            return AgentGaveUp(f"the agent gave up on a model call during an outage or at a limit: {failure}")
        return failure

    async def raise_if_time_went_on_an_outage(self) -> None:
        """Raise AgentGaveUp if the agent's time ran out while it waited for a server that has stopped answering."""
        if (route := self.route) and await is_silence_excused(route.caller, route.silence_at_timeout):
            raise AgentGaveUp(f"the time ran out {route.silence_at_timeout:.1f} s into an outage of the provider")

    def raise_tool_failure(self) -> None:
        if self._tools and self._tools.failure:
            raise self._tools.failure

    def spent_budget(self) -> str | None:
        """Return the budget that ran out at the gateway, or None. Raises any failure of the model or an MCP server."""
        self.raise_tool_failure()
        if not self.route:
            return None
        if isinstance(failure := self.route.outcome.failure, ContextExceeded):
            return "context_length"
        if failure:
            raise failure
        return self.route.budget.spent

    def record(self, trace: WireTrace) -> None:
        """If the gateway saw model calls, store them in the trace, with their messages and tools."""
        if not (route := self.route) or not route.calls:
            return
        trace.nodes, trace.calls, trace.tools = route.tree.nodes, route.calls, list(route.tools.values())
        if any(node.token_ids for node in trace.nodes):
            splits = Counter(call.split_reason for call in route.calls if call.split_reason)
            trace.info["samples"] = {"count": 1 + splits.total(), "splits": dict(splits)}
        if route.flaw:
            trace.mark_unfit(route.flaw)
        # Token ids cannot be redacted, so drop them if the text that they encode contains a secret.
        if route.trains and self._redactor.finds_long_lived(
            encode([trace.tools, *(node.message.model_dump() for node in trace.nodes)])
        ):
            trace.drop_tokens("its tokens would spell out a secret")

    def close(self) -> None:
        for route in filter(None, (self.route, self._tools)):
            self._gateway.close_route(route)
