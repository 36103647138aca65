"""The server under many streams, and over many runs: `python -m tests.bench.serve`.

Each client streams a model's reply, whose every token is its number and the time at which it was
made. Latency is from then until the client has read it. The server is the real command, and the
clients are bare sockets, so that they cost little of the machine. A run's tokens come at `--rate`.
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import psutil

from eventgraph.agents import create_react_graph
from eventgraph.models import Delta, Message, Provider, Reply
from tests.serve.serving import TOKEN, command

TOKEN_TEXT = re.compile(rb'"AIMessageChunk"[^\n]*?"content":"(\d+)@([\d.]+) "')


class Clockwork(Provider):
    """It is asked for "TOKENS RATE START", and begins at that time."""

    model = "clockwork"

    def complete(self, request, on_delta=None):
        return asyncio.run(self.acomplete(request, on_delta))

    async def acomplete(self, request, on_delta=None):
        tokens, rate, start = map(float, request.messages[-1].content.split())
        for number in range(int(tokens)):
            await asyncio.sleep(start + number / rate - time.monotonic())
            on_delta(Delta(f"{number}@{time.monotonic():.6f} "))
        return Reply(Message("assistant", "done"))


agent = create_react_graph(Clockwork(), name="agent")


async def stream(url, prompt):
    """The number and the latency of each token that arrives."""
    input = {"messages": [prompt]}
    body = json.dumps({"assistant_id": "agent", "input": input, "stream_mode": "messages-tuple"})
    head = f"POST /runs/stream HTTP/1.1\r\nHost: localhost\r\nx-api-key: {TOKEN}\r\n"
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    writer.write(f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    tokens, rest, has_ended = [], b"", False
    while data := await reader.read(2**16):
        now, (whole, _, rest) = time.monotonic(), (rest + data).rpartition(b"\n")
        tokens += [(int(number), now - float(made)) for number, made in TOKEN_TEXT.findall(whole)]
        has_ended |= b"event: end" in whole
    writer.close()
    assert has_ended, rest
    return tokens


def cpu_s(process):
    return sum(process.cpu_times()[:2])


async def measure_streams(url, process, clients, tokens, rate, lead_s):
    start = time.monotonic() + lead_s
    prompts = [f"{tokens} {rate} {start + n / clients}" for n in range(clients)]
    streams = asyncio.gather(*(stream(url, prompt) for prompt in prompts))
    await asyncio.sleep(lead_s)
    before = cpu_s(process)
    got = await streams
    whole = sum([number for number, _ in each] == list(range(tokens)) for each in got)
    cuts = statistics.quantiles((late * 1000 for each in got for _, late in each), n=100)
    print(
        f"{clients} clients, each {tokens} tokens at {rate:g} a second: {whole} got all, in order"
    )
    print(f"  latency: median {cuts[49]:.1f} ms, p95 {cuts[94]:.1f} ms, p99 {cuts[98]:.1f} ms")
    print(f"  server's CPU: {(cpu_s(process) - before) / clients / tokens * 1e6:.0f} us a token")
    assert whole == clients


async def measure_memory(url, process, runs):
    async def client(count):
        for _ in range(count):
            assert len(await stream(url, "3 1000 0")) == 3

    sizes, before, each = [], cpu_s(process), max(runs // 100, 1)
    for _ in range(10):
        await asyncio.gather(*(client(each) for _ in range(10)))
        sizes.append(f"{process.memory_info().rss / 2**20:.0f}")
    print(f"{each * 100:,} runs: {(cpu_s(process) - before) / each * 10:.1f} ms of CPU each")
    print(f"  resident MiB after each tenth: {' '.join(sizes)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--rate", type=float, default=20, help="tokens a second, for each client")
    parser.add_argument("--lead", type=float, default=5, help="seconds for all clients to connect")
    parser.add_argument("--runs", type=int, default=10_000)
    given = parser.parse_args()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    with TemporaryDirectory() as folder:
        serving = command(Path(folder, "runs.db"), "agent", module="tests.bench.serve")
        with serving as (server, address):
            at = urlsplit(address), psutil.Process(server.pid)
            if given.clients:
                asyncio.run(
                    measure_streams(*at, given.clients, given.tokens, given.rate, given.lead)
                )
            if given.runs:
                asyncio.run(measure_memory(*at, given.runs))


if __name__ == "__main__":
    main()
