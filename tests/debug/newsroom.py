"""Workflows for the tests of what shows and forks them. `ran` lists the functions that ran."""

import asyncio

import eventgraph
from eventgraph import Retry, Usage
from eventgraph.models import Message, ScriptedProvider, acall_model

ran = []


@eventgraph.step(repeatable=True)
async def search(query: str, page: int) -> list[str]:
    ran.append(f"search {page}")
    return [f"{query}-{page}"]


@eventgraph.step
async def research(topic: str) -> int:
    ran.append("research")
    return len([await search(topic, page) for page in (1, 2)])


@eventgraph.step
async def fetch(site: str) -> str:
    ran.append(f"fetch {site}")
    await asyncio.sleep(0)
    return site.upper()


@eventgraph.step
async def check(text: str) -> None:
    ran.append("check")
    raise ValueError("the checker is down")


@eventgraph.step
async def publish(text: str, copies: int) -> str:
    ran.append(f"publish {copies}")
    return f"{copies} printed"


async def ask(messages):
    def reply(request):
        ran.append("model")
        return f"Draft {len(request.messages)}."

    model = ScriptedProvider([reply], usage=Usage(100, 20))
    return (await acall_model(eventgraph.current_context(), model, messages)).message


@eventgraph.workflow
async def article(topic: str, copies: int = 5) -> str:
    await research(topic)
    await asyncio.gather(fetch("a"), fetch("b"), fetch("c"))
    chat = [Message("user", f"Write about {topic}.")]
    chat += [await ask(chat), Message("user", "Shorter, please.")]
    draft = (await ask(chat)).content
    try:
        await check(draft)
    except ValueError:
        if not eventgraph.interrupt("Publish unchecked?"):
            return "dropped"
    return await publish(draft, copies)


STEPS = ["input", "research", *["search"] * 2, *["fetch"] * 3, *["model"] * 2]
STEPS += ["check", "question", "publish", "return"]


def write_article(engine, thread="t"):
    engine.run({"topic": "owls"}, thread=thread)
    engine.resume(thread, answer=True)
    ran.clear()


@eventgraph.step
def double(n: int) -> int:
    ran.append(f"double {n}")
    return 2 * n


@eventgraph.workflow
def doubling(count: int) -> int:
    return sum(double(n) for n in range(count))


@eventgraph.step(retry=Retry(tries=2, pause=0))
def post(letter: str) -> str:
    raise ConnectionError("no line")


@eventgraph.workflow
def mailing() -> str:
    double(1)
    return post("hello")
