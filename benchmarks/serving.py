"""Single decisions over HTTP with a SQLite ledger, beside an empty route on the same server. It needs wrk."""

import argparse
import json
import logging
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from common import show

import truelift as tl

EMPTY = """
import sys, uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from truelift.serving.server import SERVER

async def empty(call):
    await call.body()
    return Response("{}", media_type="application/json")

uvicorn.run(Starlette(routes=[Route("/decide", empty, methods=["POST"])]), port=int(sys.argv[1]), **SERVER)
"""
LOAD = """
local rows, count = {}, 0
for line in io.lines("%s") do rows[#rows + 1] = line end
math.randomseed(os.time())
request = function()
    count = count + 1
    local id = string.format("%%x-%%d", math.random(2 ^ 30), count)
    return wrk.format("POST", "/decide", nil, '{"request_id":"' .. id .. '","row":' .. rows[count %% #rows +
    1] .. "}")
end
done = function(summary, latency)
    print("FIGURES", summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
        latency:percentile(99) / 1e3, summary.errors.status + summary.errors.timeout + summary.errors.read)
end
"""


def load(server: list[str], script: Path, clients: list[int], seconds: int) -> list[dict[str, float]]:
    """Each client asks again as soon as it is answered."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{(port := listener.getsockname()[1])}"
    found = []
    with subprocess.Popen([sys.executable, *server, str(port)]) as process:
        try:
            time.sleep(5)
            for count in clients:
                call = ["wrk", "-t1", f"-c{count}", f"-d{seconds}s", "-s", str(script), url]
                said = subprocess.run(call, capture_output=True, text=True, check=True).stdout
                figures = map(float, re.findall(r"FIGURES(.*)", said)[0].split())
                found.append(
                    dict(zip(("a second", "median ms", "99th percentile", "errors"), figures, strict=True))
                )
            if "serve" in server:
                print(json.load(urllib.request.urlopen(f"{url}/budget")))
        finally:
            process.terminate()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16, 32, 64])
    parser.add_argument("--seconds", type=int, default=10)
    args = parser.parse_args()
    logging.disable()
    shop = tl.shop()
    model = tl.fit(
        tl.Campaign(shop.log, treatment="group", engagement="redeemed", outcome="bought", id="customer")
    )
    with tempfile.TemporaryDirectory() as scratch:
        policy, rows, script, ledger = (
            Path(scratch, name) for name in ("policy", "rows", "load.lua", "ledger")
        )
        tl.plan(
            model, shop.audience, tl.Coupon(margin=20, cost=8), tl.Budget(share=0.3), holdout=0.05
        ).freeze().save(policy)
        shop.audience.write_ndjson(rows)
        script.write_text(LOAD % rows)
        serve = [
            "-m",
            "truelift",
            "serve",
            str(policy),
            "--ledger",
            str(ledger),
            "--spend",
            "1000000",
            "--port",
        ]
        ours, empty = (load(server, script, args.clients, args.seconds) for server in (serve, ["-c", EMPTY]))
    show(
        {
            "clients": count,
            **one,
            "empty route": other["a second"],
            "ratio": one["a second"] / other["a second"],
        }
        for count, one, other in zip(args.clients, ours, empty, strict=True)
    )


if __name__ == "__main__":
    main()
