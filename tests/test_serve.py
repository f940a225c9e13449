import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import servers
from conftest import COUPON

import truelift as tl

TOKEN = "a-token-of-some-length"


@pytest.fixture(scope="module")
def policy(model, shop, tmp_path_factory):
    path = tmp_path_factory.mktemp("policy") / "offer.policy"
    tl.plan(model, shop.audience, COUPON, tl.Budget(share=0.3), holdout=0.1).freeze().save(path)
    return path


@pytest.fixture(scope="module")
def rows(shop):
    return json.loads(shop.audience.write_json())


class Server:
    def __init__(self, *words, port=0, token=None):
        call = [sys.executable, "-m", "truelift", "serve", *map(str, words), "--port", str(port)]
        self.process = subprocess.Popen(
            call, stderr=subprocess.PIPE, text=True, env=os.environ | {"TRUELIFT_TOKEN": token or ""}
        )
        self.said = self.process.stderr.readline()
        self.port, self.headers = (
            int(re.search(r"1:(\d+)\.", self.said)[1]),
            {"Authorization": f"Bearer {token}"},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def call(self, path, body=None, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            content = body if isinstance(body, bytes | None) else json.dumps(body)
            connection.request("GET" if body is None else "POST", path, content, self.headers | headers)
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, text if path == "/metrics" else json.loads(text)


def test_a_service_answers_refuses_swaps_and_stops(policy, rows, shop, model, tmp_path):
    path = shutil.copy(policy, tmp_path)
    with Server(path, "--ledger", tmp_path / "ledger", token=TOKEN) as server:
        expected = tl.load_policy(policy).apply(shop.audience)["send", "offer", "propensity"].to_dicts()
        requests = [{"request_id": f"r{n}", "row": row} for n, row in enumerate(rows)]
        answers = [server.call("/decide", request)[1] for request in requests[:20]]
        answers += server.call("/batch", {"requests": requests[20:1000]})[1]["decisions"]
        assert [{name: one[name] for name in expected[0]} for one in answers] == expected[:1000]
        assert server.call("/budget")[1]["spend"] == pytest.approx(
            sum(one["spend"] for one in answers if one["send"])
        )

        def with_cell(**cells):
            return {"request_id": "bad", "row": rows[0] | cells}

        faults = [
            (422, "'age'", "/decide", with_cell(age="old")),
            (422, "'signed_up'", "/decide", with_cell(signed_up="soon")),
            (422, "'channel'", "/decide", with_cell(channel="x" * 2000)),
            (422, "'region'", "/decide", with_cell(region={"a": 1})),
            (422, "'customer'", "/decide", with_cell(customer=None)),
            (422, "request_id", "/decide", {"row": rows[0]}),
            (422, "requests[1]", "/batch", {"requests": [requests[1500], {"request_id": "bad", "row": {}}]}),
            (422, "Split", "/batch", {"requests": [{}] * 1001}),
            (422, "--item", "/rank", {"request_id": "bad", "row": {}, "items": [{}]}),
            (400, "not JSON", "/decide", b'{"row": NaN}'),
            (404, "'nobody'", "/outcomes", {"request_id": "nobody", "spend": 8}),
        ]
        for status, named, route, body in faults:
            found, answer = server.call(route, body)
            assert (found, named in answer["error"], answer["send"]) == (status, True, False), answer
        assert server.call("/decide", b"{}", **{"Content-Length": "2000000"})[0] == 413
        assert [
            server.call(route, Authorization="Bearer no")[0] for route in ("/budget", "/metrics", "/health")
        ] == [401, 401, 200]
        assert server.call("/budget")[1]["decisions"] == 1000
        schema = server.call("/openapi.json")[1]["components"]["schemas"]["Row"]
        assert sorted(schema["required"]) == model.features
        assert float(re.search(r'drift{feature="age"} (.*)', server.call("/metrics")[1])[1]) < 0.1

        tl.plan(model, shop.audience, COUPON, tl.Budget(count=0)).freeze().save(path)
        with ThreadPoolExecutor(4) as pool:
            during = pool.map(lambda request: server.call("/decide", request)[0], requests[1000:1200])
            assert server.call("/reload", {})[0] == 200
            assert set(during) == {200}
        assert not any(
            one["send"] for one in server.call("/batch", {"requests": requests[1200:]})[1]["decisions"]
        )
        assert server.call("/batch", {"requests": requests[:1000]})[1]["decisions"] == answers
        (tmp_path / "offer.policy").write_bytes(b"cut short")
        assert (server.call("/reload", {})[0], server.call("/decide", requests[0])[0]) == (422, 200)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(20) == 0


def hammer(ports, rows, disturb):
    """Eight clients ask every question twice, and again until it is answered. Gives every answer to each."""
    answers, asked = {}, iter(np.random.default_rng(0).permutation(2 * len(rows)) % len(rows))

    def client(port):
        caller = Server.__new__(Server)
        caller.port, caller.headers = port, {}
        for number in asked:
            for _ in range(600):
                with contextlib.suppress(OSError, http.client.HTTPException):
                    status, answer = caller.call("/decide", {"request_id": f"r{number}", "row": rows[number]})
                    if status == 200:
                        answers.setdefault(number, []).append(answer)
                        break
                    assert (status, answer["send"]) == (503, False) and servers.PASSWORD not in answer[
                        "error"
                    ]
                time.sleep(0.05)

    def when(count):
        while len(answers) < count and not all(one.done() for one in clients):
            time.sleep(0.005)

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, ports[n % len(ports)]) for n in range(8)]
        disturb(when)
        [one.result() for one in clients]
    return answers


def check_nothing_was_lost(answers, budget, rows):
    assert len(answers) == len(rows) == budget["decisions"] and all(
        first == second for first, second in answers.values()
    )
    sent = [first for first, _ in answers.values() if first["send"]]
    assert (budget["sends"], budget["spend"]) == (len(sent), pytest.approx(sum(one["spend"] for one in sent)))
    assert 0.97 * 250 < budget["spend"] <= 250


@pytest.mark.slow
def test_kills_and_repeats_break_no_limit_and_change_no_answer(policy, rows, tmp_path):
    words, port = (policy, "--ledger", tmp_path / "ledger", "--spend", 250), servers.free_port()
    with contextlib.ExitStack() as running:
        started = [running.enter_context(Server(*words, port=port))]

        def disturb(when):
            for count in 300, 600:
                when(count)
                started[-1].process.kill()
                started[-1].process.wait()
                started.append(running.enter_context(Server(*words, port=port)))

        check_nothing_was_lost(
            hammer([port], rows[:1000], disturb), started[-1].call("/budget")[1], rows[:1000]
        )
        assert started[-1].call("/budget", Host="elsewhere.example")[0] == 403


@pytest.mark.slow
@pytest.mark.xdist_group("postgres")
def test_two_processes_share_a_ledger_through_a_crash_of_postgres(policy, rows, postgres):
    words = policy, "--ledger", f"{postgres.url()}#a 'live' 100% one", "--spend", 250
    with Server(*words) as first, Server(*words) as second:

        def disturb(when):
            when(400)
            postgres.stop()
            try:
                assert first.call("/health")[0] == 503
            finally:
                postgres.start()

        answers = hammer([first.port, second.port], rows[:1000], disturb)
        check_nothing_was_lost(answers, second.call("/budget")[1], rows[:1000])
