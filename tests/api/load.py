"""Keeps CLIENTS connections asking one agent without pause: ADDRESS CLIENTS SECONDS IDENTITY...

Prints how many answers had each status. A connection that ends unannounced, or an answer that is cut short, counts as "broken".
"""

import asyncio
import itertools
import json
import ssl
import sys
import time
from collections import Counter

ADDRESS, CLIENTS, SECONDS, *IDENTITIES = sys.argv[1:]
CALLS = ["GET /v1/status", "GET /metrics", "GET /v1/operations", "GET /v1/status", "GET /readyz", "POST /v1/doctor"]
answers: Counter[str] = Counter()
waits: list[float] = []


def context(identity: str) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile=f"{identity}/ca.crt")
    tls.load_cert_chain(f"{identity}/tls.crt", f"{identity}/tls.key")
    return tls


async def ask(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, call: str) -> tuple[str, bool]:
    """The answer's status, and whether it says that the connection ends."""
    body = "content-type: application/json\r\ncontent-length: 2\r\n\r\n{}" if call.startswith("POST") else "\r\n"
    writer.write(f"{call} HTTP/1.1\r\nhost: agent\r\n{body}".encode())
    status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().lower().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    if "content-length" in headers:
        await reader.readexactly(int(headers["content-length"]))
    else:
        while await reader.readexactly(int(await reader.readline(), 16) + 2) != b"\r\n":
            pass
    return status.split()[1], headers.get("connection") == "close"


async def client(number: int, tls: ssl.SSLContext, until: float) -> None:
    try:
        reader, writer = await asyncio.open_connection(ADDRESS, 10280, ssl=tls)
        for call in itertools.islice(itertools.cycle(CALLS), number % len(CALLS), None):
            if (asked := time.monotonic()) > until:
                return writer.close()
            status, is_last = await asyncio.wait_for(ask(reader, writer, call), 15)
            answers[status] += 1
            waits.append(time.monotonic() - asked)
            if is_last:
                writer.close()
                reader, writer = await asyncio.open_connection(ADDRESS, 10280, ssl=tls)
    except (OSError, EOFError, ValueError, asyncio.TimeoutError) as error:
        print(repr(error), file=sys.stderr)
        answers["broken"] += 1


async def main() -> None:
    until, contexts = time.monotonic() + int(SECONDS), itertools.cycle([context(i) for i in IDENTITIES])
    await asyncio.gather(*(client(number, next(contexts), until) for number in range(int(CLIENTS))))


asyncio.run(main())
waits.sort()
print(json.dumps({"answers": answers, "median_s": round(waits[len(waits) // 2], 3), "slowest_s": round(waits[-1], 3)}))
