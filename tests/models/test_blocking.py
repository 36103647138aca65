"""A provider that only has `complete`, awaited."""

import asyncio
import subprocess
import sys
import threading

from eventgraph.models import Message, Request, ScriptedProvider

GIVES_UP = """
import asyncio, threading
from eventgraph.models import Request, ScriptedProvider

call = ScriptedProvider([lambda _: threading.Event().wait()]).acomplete(Request([]))
try:
    asyncio.run(asyncio.wait_for(call, 0.2))
except TimeoutError:
    print("given up")
"""


def test_no_call_waits_for_another():
    barrier = threading.Barrier(50, timeout=60)
    provider = ScriptedProvider([lambda _: str(barrier.wait())] * 50)

    async def ask_all():
        request = Request([Message("user", "Hi")])
        return await asyncio.gather(*(provider.acomplete(request) for _ in range(50)))

    assert {int(reply.message.content) for reply in asyncio.run(ask_all())} == set(range(50))


def test_a_call_that_was_given_up_does_not_keep_the_process_alive():
    ended = subprocess.run([sys.executable, "-c", GIVES_UP], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout.strip()) == (0, b"given up")
