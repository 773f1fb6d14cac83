"""From a model's hot region to a plan: through the MCP server, the commands, and `optimize --llm`."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mcp import Client, StdioServerParameters
from typer.testing import CliRunner

from burnish.cli.main import app
from burnish.core.device import Card
from burnish.explore.moves import Budget
from burnish.explore.regions import HotRegion, RegionSubject
from burnish.explore.spending import choose
from burnish.referee.judgement import Judgement
from burnish.search.tuner import machine_name
from burnish.store.shelf import Shelf

from support import windows
from support.chat_server import reply, serving


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The tests share a store, so that the region is timed once."""
    folder = tmp_path_factory.mktemp("agents")
    (folder / "window.py").write_text(windows.PROBLEM + "print('a line for standard output')\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BURNISH_HOME", str(folder / "home"))
        patch.setenv("no_proxy", "127.0.0.1")
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            patch.delenv(name, raising=False)
        yield folder / "window.py"


def agent(*arguments):
    return CliRunner().invoke(app, ["agent", *map(str, arguments), "--device", "cpu"], catch_exceptions=False)


def test_an_mcp_client_and_the_commands_list_read_submit_and_keep(model):
    async def converse():
        arguments = ["-m", "burnish", "mcp", "--device", "cpu"]
        async with Client(
            StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
        ) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                assert not result.is_error, result.content
                return result.structured_content

            tools = {tool.name for tool in (await client.list_tools()).tools}
            assert tools == {"list_regions", "get_problem", "submit", "keep_winner"}
            refusal = await client.call_tool("get_problem", {"problem": "nowhere.py"})
            assert refusal.is_error and "nowhere.py does not exist" in refusal.content[0].text

            (region,) = (await call("list_regions", target=str(model), budget=900))["regions"]
            assert "max_pool" in region["title"] and 0 < region["headroom_ms"] < region["ms"]
            problem = await call("get_problem", problem=(name := region["name"]))
            assert "def forward(in0)" in problem["statement"] and "def call(" in problem["compiled_source"]
            assert problem["best"] is None and not (await call("keep_winner", problem=name))["kept"]

            strided = windows.FAST_REGION.replace("doubled(x),", "doubled(x).mT.contiguous().mT,")
            wrong = await call("submit", problem=name, source=strided)
            assert wrong["accepted"] is False and "strides" in wrong["feedback"]

            right = await call("submit", problem=str(model), source=windows.FAST, idea="double the window")
            assert right["accepted"] and right["faster"] and right["verdict"]["baseline"]["name"] == "eager"
            kept = await call("keep_winner", problem=str(model))
            assert kept["kept"] and Path(kept["source"]).read_text() == windows.FAST
            return name

    name = asyncio.run(converse())
    shown = agent("problem", model).stdout
    assert "## The best source" in shown and "def doubled" in shown and "double the window" in shown
    (broken := model.with_name("broken.py")).write_text("def forward(:")
    refused = agent("submit", name, broken, "--json")
    assert (refused.exit_code, json.loads(refused.stdout)["trial"]) == (1, 1)


def test_a_language_models_kernel_enters_the_plan_and_speeds_up_the_whole_model(model, tmp_path, monkeypatch):
    with serving(reply(windows.FAST_REGION)) as server:
        options = ["--llm", "small", "--llm-url", server.url(), "--llm-trials", "1", "--budget", "900"]
        command = ["optimize", str(model), "--device", "cpu", "--out", str(tmp_path / "plan"), "--json", *options]
        done = subprocess.run([sys.executable, "-m", "burnish", *command], capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    (region,) = found["regions"]
    assert found["status"] == "improved" and region["used"] and region["winner"].startswith("kept"), found
    assert "def doubled" in (tmp_path / "plan" / "kernels" / f"{region['key']}.py").read_text()
    assert "What torch.compile makes of it" in server.prompts[0] and "was kept" in " ".join(found["notes"])

    name, shelf = f"region:{region['key']}", Shelf(machine_name(Card.of(torch.device("cpu"))))
    assert agent("keep", name, "--forget").exit_code == 0 and shelf.kept() == {}
    # The judge has heard it twice already, and a third time would only make this test longer.
    accepted = Judgement("", "", 1, 0, "accepted", speedup=5.0, interval=(4.0, 6.0))
    monkeypatch.setattr(RegionSubject, "judge", lambda *_: accepted)
    assert agent("keep", name).stdout.startswith("Kept") and shelf.kept()[region["key"]].name == region["winner"]
    assert agent("keep", name, "--forget").exit_code == 0


def test_the_model_is_spent_on_the_most_headroom_and_not_on_vendor_calls():
    def region(ms, count=1, vendor_call=False):
        return HotRegion(None, count, ms, 1.0, None, vendor_call)

    regions = [region(1.01, 999), region(50, vendor_call=True), region(2), region(3), region(2, 9), region(None)]
    chosen = choose(regions, Budget(60, 4))
    shares = [(each.headroom_ms, share.seconds, share.trials) for each, share in chosen]
    assert shares == [
        (9, 20, 2),
        (2, 20, 1),
        (1, 20, 1),
    ]
    assert len(choose(regions, Budget(60, 1))) == 1
