"""The steps as tools of an MCP server on standard input and output."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from burnish.agents.steps import Answer, Steps
from burnish.core.errors import BurnishError
from burnish.core.extras import imported
from burnish.core.strict_json import to_json
from burnish.core.version import __version__
from burnish.formats.hubs import Sizing

_INSTRUCTIONS = (
    "Burnish judges kernels for PyTorch. Call list_regions on a model, get_problem on a region with headroom, "
    "submit until a solution is right and faster, then keep_winner. A problem file needs no list_regions."
)


def serve(steps: Steps) -> None:
    """While it serves, the SDK sends whatever else is printed to standard error."""
    imported("mcp", "`burnish mcp`")
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    server = MCPServer("burnish", instructions=_INSTRUCTIONS, version=__version__, log_level="WARNING")
    thread = ThreadPoolExecutor(1)  # the steps change PyTorch's settings while they run, so they take turns

    def perform(step: Callable[[], Answer]) -> Answer:
        try:
            return dict(json.loads(to_json(thread.submit(step).result())))
        except BurnishError as error:
            raise ToolError(str(error)) from None

    @server.tool()
    def list_regions(
        target: str,
        budget: float = 60,
        case: str | None = None,
        random_weights: bool = False,
        dtype: str | None = None,
        batch: int | None = None,
        tokens: int | None = None,
    ) -> dict[str, Any]:
        """List a model's regions, those furthest above their floor first. This takes a minute or more.

        `target` is the path of a problem file, hf:NAME or timm:NAME. The last four arguments size a hub's model.
        `budget` is seconds for tuning Burnish's own kernels first. `headroom_ms` is the most that a region can save.
        """
        return perform(
            lambda: {"regions": steps.regions(target, budget, case, Sizing(random_weights, dtype, batch, tokens))}
        )

    @server.tool()
    def get_problem(problem: str, case: str | None = None) -> dict[str, Any]:
        """Get a problem's reference and rules, its best source so far, and lessons from similar problems.

        `problem` is a region's name from list_regions, or the path of a problem file.
        """
        return perform(lambda: steps.problem(problem, case))

    @server.tool()
    def submit(problem: str, source: str, idea: str = "", case: str | None = None) -> dict[str, Any]:
        """Judge a solution: check its values, then time it. `feedback` says what is wrong, or where the time goes.

        `source` is the text of one Python file, or a schedule as JSON. `idea` is the change, in a line.
        """
        return perform(lambda: steps.submit(problem, source, idea, case))

    @server.tool()
    def keep_winner(problem: str, case: str | None = None) -> dict[str, Any]:
        """Judge the fastest right submission again. A region's then competes for a place in plans on this machine."""
        return perform(lambda: steps.keep(problem, case))

    server.run("stdio")
