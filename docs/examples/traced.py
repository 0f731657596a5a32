"""A small agent with a bad day, to look at in Jaeger. Run it twice: the second run resumes the first's trace."""

import asyncio

import agentguard as ag

run = ag.resumable("research")


@ag.step(idempotent=True)
async def search(query: str) -> list[str]:
    await asyncio.sleep(0.2)
    return [f"{query}/a", f"{query}/b"]


@ag.step(idempotent=True, timeout=0.4, attempts=2, backoff=0.2, fallback=lambda error, page: "")
async def fetch(page: str) -> str:
    await asyncio.sleep(60 if not run.resumed and page.endswith("b") else 0.15)
    return f"text of {page}"


async def main() -> None:
    async with run:
        with ag.budget(5, name="agent"):
            pages = await search("deadlines")
            with ag.budget(reserve=1, name="read"):
                print([await fetch(page) for page in pages])


ag.export_traces(service_name="agent")
asyncio.run(main())
