import asyncio
import json

import pytest

import agentguard as ag
from tests.cli.commands import cli


def test_runs_are_listed_shown_settled_and_removed():
    @ag.step(name="[red]pay\x1b")
    async def pay():
        raise ConnectionError

    @ag.step(idempotent=True, attempts=1)
    async def checkout():
        return await pay()

    async def main():
        async with ag.resumable("order"), ag.budget(name="billing"):
            return await checkout()

    with pytest.raises(ConnectionError):
        asyncio.run(main())
    assert [(run["id"], run["state"]) for run in json.loads(cli("runs", "list", "--json").stdout)] == [
        ("order", "unsettled")
    ]
    lines = cli("runs", "show", "order").stdout.splitlines()
    assert [line.split()[1] for line in lines[1:4]] == ["billing", "checkout", "[red]pay\\x1b"]
    assert len(json.loads(cli("runs", "show", "order", "--json").stdout)["calls"]) == 2
    cli("runs", "settle", "order", "--result", '{"id": 7}')
    assert asyncio.run(main()) == {"id": 7}
    assert json.loads(cli("runs", "prune", "--json").stdout) == {"deleted": []}
    assert cli("runs", "delete", "order").returncode == 0
    assert "no runs" in cli("runs", "list").stdout
