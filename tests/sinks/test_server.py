import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

import gradwatch
from gradwatch.config import Settings
from gradwatch.records import Crash
from gradwatch.sinks import endpoints, listener, scrapers
from gradwatch.sinks.endpoints import Endpoint
from gradwatch.status import Ending
from gradwatch.support.guard import Guard
from tests.kit import mlp
from tests.sinks.parts import AS_PROMETHEUS, Watched, connect, exchange, finding, get, reserve, scrape, values
from tests.support import wait_for


@pytest.fixture
def serve():
    with ExitStack() as endpoints:

        def start(watch=None, **settings):
            endpoint = Endpoint(watch or Watched(steps=7), Settings(**{"port": 0, **settings}), Guard())
            return endpoints.enter_context(closing(endpoint))

        yield start


def steps(url):
    return values(scrape(url), "gradwatch_steps_total")


def listening_on(url):
    port = int(url.rpartition(":")[2])
    return [
        each.laddr.ip
        for each in psutil.Process().net_connections()
        if (each.status, each.laddr.port) == ("LISTEN", port)
    ]


def test_it_listens_on_loopback_only(serve):
    url = serve().url
    assert listening_on(url) == ["127.0.0.1"]
    assert steps(url) == [7]
    assert get(f"{url}/nothing")[0] == 404


def test_port_off_serves_nothing(serve):
    assert serve(port=None).url is None


def test_the_port_is_the_base_plus_the_local_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    with reserve() as holder:
        port = holder.getsockname()[1]
        assert gradwatch.attach(mlp(), port=port - 3).url == f"http://127.0.0.1:{port}"


def test_a_taken_port_gives_way_to_a_free_one_and_says_so(serve, caplog):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        url = serve(port=port).url
    assert steps(url) == [7]
    assert caplog.messages == [f"gradwatch: port {port} is taken; serving on port {url.rpartition(':')[2]} instead"]


def test_a_port_past_the_last_gives_way_too(caplog, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert steps(gradwatch.attach(mlp(), port=65535).url) == [0]
    assert "port 65536 is past 65535" in caplog.text


def test_a_host_that_cannot_be_bound_is_said_and_survived(serve, caplog):
    assert serve(host="no\0name").url is None
    assert "there is no /metrics or page" in caplog.text


def test_watches_share_one_server_until_the_last_ends(serve):
    threads = set(threading.enumerate())
    first, second = serve(Watched(model="A", steps=1)), serve(Watched(model="B", steps=2))
    assert first.url == second.url
    assert steps(first.url) == [1, 2]
    first.close()
    assert steps(second.url) == [2]
    second.close()
    assert listening_on(second.url) == []
    assert set(threading.enumerate()) <= threads


def test_a_token_guards_every_page(serve):
    url = serve(token="sécret").url
    for path in ("/metrics", "/", "/view.json"):
        assert get(url + path)[0] == 401
        assert get(url + path, {"Authorization": "Bearer wrong"})[0] == 401
    assert scrape(url, {"Authorization": "Bearer sécret".encode()})


@pytest.mark.parametrize(
    ("host", "status"), [("localhost:8000", 200), ("[::1]:8000", 200), ("127.0.0.1", 200), ("rebound.example", 403)]
)
def test_loopback_answers_to_local_names_only(serve, host, status):
    assert get(f"{serve().url}/metrics", {"Host": host})[0] == status


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"\x16\x03\x01\x00\xff\r\n\r\n", 400),
        (b"\r\n\r\n", 400),
        (b"GET /metrics\r\n\r\n", 400),
        (b"GET /\xff\xfe HTTP/1.1\r\n\r\n", 400),
        (b"GET /metrics HTTP/1.1\r\nno colon\r\n\r\n", 400),
        (b"GET /../../pyproject.toml HTTP/1.1\r\n\r\n", 404),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n" + b"x" * 2**20, 405),
        (b"GET /" + b"x" * 2**20, 431),
        (b"GET /metrics HTTP/1.1\r\n" + b"Cookie: crumb\r\n" * 2**16, 431),
        (b"GET /metrics?a=b HTTP/1.0\n\n", 200),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_malformed_or_oversized_request_is_refused(serve, request_bytes, status):
    endpoint = serve()
    assert exchange(endpoint.url, request_bytes).startswith(b"HTTP/1.1 %d " % status)
    assert steps(endpoint.url) == [7]
    assert endpoint.guard.errors == 0


def test_head_has_no_body(serve):
    assert exchange(serve().url, b"HEAD /metrics HTTP/1.1\r\n\r\n").endswith(b"Connection: close\r\n\r\n")


def test_fifty_scrapers_at_once_are_all_served(serve):
    url, together = serve().url, threading.Barrier(50)

    def one(_):
        together.wait()
        return steps(url)

    with ThreadPoolExecutor(50) as pool:
        assert list(pool.map(one, range(50))) == [[7]] * 50


def test_stalled_clients_lock_nobody_out_and_cost_no_thread(serve):
    endpoint = serve()
    threads = threading.active_count()
    with ExitStack() as clients:
        stalled = [clients.enter_context(connect(endpoint.url)) for _ in range(listener.MOST_CLIENTS + 20)]
        stalled[-1].sendall(b"GET /metr")
        assert steps(endpoint.url) == [7]
        assert threading.active_count() == threads
        assert stalled[0].recv(1) == b""
        endpoint.close()
        assert stalled[-1].recv(1) == b""


def test_a_client_that_never_reads_holds_up_nobody_and_is_dropped(monkeypatch):
    monkeypatch.setattr(listener, "CLIENT_SECONDS", 0.5)
    bodies = {"/large": bytes(32 * 2**20), "/small": b"fine"}
    serving = listener.Listener(
        "127.0.0.1", 0, lambda request: listener.Response(listener.HTTPStatus.OK, bodies[request.path])
    )
    serving.start()
    url = f"http://127.0.0.1:{serving.port}"

    def served():
        return [each for each in psutil.Process().net_connections() if each.laddr.port == serving.port and each.raddr]

    with closing(serving), connect(url) as deaf, deaf.makefile("rb") as answer:
        deaf.sendall(b"GET /large HTTP/1.1\r\n\r\n")
        assert get(f"{url}/small") == (200, b"fine")
        wait_for(lambda: not served())
        assert len(answer.read()) < len(bodies["/large"])


def test_an_error_in_a_scrape_is_counted_and_the_server_lives(serve):
    watch = Watched(steps=7)
    endpoint = serve(watch)
    watch.set(probes=None)
    assert get(f"{endpoint.url}/metrics")[0] == 500
    watch.set(probes=())
    assert (steps(endpoint.url), endpoint.guard.errors) == ([7], 1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_scrape_keeps_neither_the_port_nor_the_client(serve):
    watch, scraping, forked = Watched(steps=7), threading.Event(), threading.Event()
    status = watch.status()
    endpoint = serve(watch)
    watch.status = lambda: (scraping.set(), forked.wait(), status)[-1]
    wait, release = os.pipe()
    with connect(endpoint.url) as client, client.makefile("rb") as answer:
        client.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
        scraping.wait()
        if (child := os.fork()) == 0:
            try:
                endpoint.close()
                os.read(wait, 1)
            finally:
                os._exit(0)
        try:
            forked.set()
            assert b"gradwatch_steps_total" in answer.read()
            assert steps(endpoint.url) == [7]
            port = client.getpeername()[1]
            wait_for(lambda: all(each.laddr.port != port for each in psutil.Process(child).net_connections()), 10)
            endpoint.close()
            assert serve(port=port).url == endpoint.url
        finally:
            os.write(release, b"x")
            os.waitpid(child, 0)
            os.close(wait)
            os.close(release)


class TestLastScrape:
    """close() runs on a thread here. With a wait this long, one that waits in vain never returns."""

    @pytest.fixture(autouse=True)
    def patient(self, monkeypatch):
        monkeypatch.setattr(scrapers, "LONGEST_WAIT_SECONDS", 600.0)
        monkeypatch.setattr(scrapers, "_SLACK_SECONDS", 300.0)

    @staticmethod
    def end(endpoint, seconds, **fields):
        endpoint.source.set(**fields)
        closer = threading.Thread(target=endpoint.close, daemon=True)
        closer.start()
        closer.join(seconds)
        return closer

    def test_an_ending_watch_waits_for_a_regular_scraper(self, serve):
        endpoint = serve()
        assert [values(scrape(endpoint.url, AS_PROMETHEUS), "gradwatch_reports_end") for _ in "12"] == [[0], [1]]
        # The server notes a scrape after answering it, and has done so once it answers anything else.
        get(f"{endpoint.url}/nothing")
        closer = self.end(endpoint, 0.2, state="finished")
        assert values(scrape(endpoint.url, AS_PROMETHEUS), "gradwatch_state", state="finished") == [1]
        closer.join(30)
        assert not closer.is_alive()

    def test_a_crash_waits_to_be_found_if_it_was_announced(self, serve, tmp_path):
        endpoint = serve(discovery_dir=tmp_path)
        closer = self.end(endpoint, 0.2, state="failed", findings=(finding("stale_graph", "critical"),))
        assert values(scrape(endpoint.url, AS_PROMETHEUS), "gradwatch_finding_info", kind="stale_graph") == [1]
        closer.join(30)
        assert not closer.is_alive()

    def test_several_watches_wait_once_for_all(self, serve, tmp_path):
        first, last = (serve(Watched(model=name), discovery_dir=tmp_path) for name in "AB")
        assert not self.end(first, 30, state="failed", findings=(finding(),)).is_alive()
        closer = self.end(last, 0.2, state="finished")
        text = scrape(last.url, AS_PROMETHEUS)
        assert values(text, "gradwatch_finding_info", model="A") == [1]
        assert values(text, "gradwatch_state", model="B", state="finished") == [1]
        closer.join(30)
        assert not closer.is_alive()

    def test_an_ended_watch_is_shown_until_it_is_replaced_or_old(self, serve, monkeypatch):
        url = serve(Watched(model="Stays")).url
        for name in "AB":
            self.end(serve(Watched(model=name)), 30, state="finished", findings=(finding(),))
        serve(Watched(model="A"))
        text = scrape(url, AS_PROMETHEUS)
        assert [values(text, "gradwatch_finding_info", model=name) for name in "AB"] == [[], [1]]
        monkeypatch.setattr("gradwatch.sinks.ended_recordings._ENDED_SECONDS", 0)
        assert values(scrape(url, AS_PROMETHEUS), "gradwatch_state", model="B") == []

    def test_nobody_waits_for_curl(self, serve):
        endpoint = serve()
        for _ in range(3):
            scrape(endpoint.url)
        assert not self.end(endpoint, 30, state="failed", findings=(finding(),)).is_alive()

    def test_a_healthy_job_does_not_wait_to_be_found(self, serve, tmp_path):
        assert not self.end(serve(discovery_dir=tmp_path), 30, state="finished").is_alive()

    def test_the_wait_is_bounded(self, serve, tmp_path, monkeypatch):
        monkeypatch.setattr(scrapers, "LONGEST_WAIT_SECONDS", 0.1)
        assert not self.end(serve(discovery_dir=tmp_path), 30, state="failed", findings=(finding(),)).is_alive()


class TestServingOnceMore:
    """A scraper sees a first watch end. What follows is too short for it to see, and then the job ends."""

    @pytest.fixture
    def first(self, serve, monkeypatch):
        monkeypatch.setattr(endpoints, "_closed", [])
        first = serve(Watched(model="First", state="finished", job_goes_on=True))
        scrape(first.url, AS_PROMETHEUS)
        first.close()
        # The next watch takes the account over.
        endpoints.amend(Ending().applied_to(first.source.status()))
        return first

    @staticmethod
    def last_scrape(url, ending):
        def scraped():
            with suppress(OSError):
                return scrape(url, AS_PROMETHEUS)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(endpoints.serve_once_more, ending)
            return wait_for(scraped, 15)

    @pytest.mark.parametrize("port", ["same", 0, None])
    @pytest.mark.parametrize(("ending", "state"), [(Ending(), "finished"), (Ending(Crash("KeyError", "")), "failed")])
    def test_an_earlier_servers_scraper_hears_how_the_job_did(self, serve, first, port, ending, state):
        later = Watched(model="Later", state="finished", job_goes_on=True)
        serve(later, port=int(first.url.rpartition(":")[2]) if port == "same" else port).close()
        endpoints.amend(ending.applied_to(later.status()))
        text = self.last_scrape(first.url, ending)
        assert values(text, "gradwatch_state", state=state) == [1]
        assert values(text, "gradwatch_job_goes_on") == [0]

    def test_a_scraper_that_saw_the_job_end_on_a_later_server_is_not_waited_for(self, serve, first, monkeypatch):
        later = serve(Watched(model="Later", state="finished"))
        scrape(later.url, AS_PROMETHEUS)
        later.close()
        monkeypatch.setattr(listener.Listener, "serve_while", lambda *_: pytest.fail("it served again"))
        endpoints.serve_once_more(Ending())
