"""Prometheus, Alertmanager and the Pushgateway as deploy/compose.yaml starts them, moved to ports of their own."""

import json
import shutil
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import yaml

from tests.sinks.parts import address, get, reserve
from tests.support import ROOT, program, wait_for

COMPOSE = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())
DEBIAN_NAMES = {
    "prometheus": "prometheus",
    "alertmanager": "prometheus-alertmanager",
    "pushgateway": "prometheus-pushgateway",
}


@contextmanager
def http_server(answer):
    """Serves `answer(method, path, headers, body) -> (status, JSON or text)`, and yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = answer(self.command, self.path, self.headers, body)
            content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
            self.send_response(status)
            self.send_header("Content-Type", "text/html" if isinstance(reply, str) else "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_DELETE = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


class Stack(ExitStack):
    """Only addresses and paths differ from what is shipped; intervals, rules and routes are untouched."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.targets = folder / "targets"
        self.targets.mkdir()
        # Each is (receiver, the webhook's JSON).
        self.notifications = []
        self.addresses = {name: address(self.enter_context(reserve())) for name in DEBIAN_NAMES}
        self.ports = [self.enter_context(reserve()).getsockname()[1] for _ in range(8)]
        self._moves = {
            "127.0.0.1:9090": self.addresses["prometheus"],
            "127.0.0.1:9093": self.addresses["alertmanager"],
            "127.0.0.1:9091": self.addresses["pushgateway"],
            **{f"127.0.0.1:{19400 + rank}": f"127.0.0.1:{port}" for rank, port in enumerate(self.ports)},
            "/etc/gradwatch/targets": str(self.targets),
            "=/etc/": f"={folder}/",
            "path=/prometheus": f"path={folder}/samples",
            "path=/alertmanager": f"path={folder}/silences",
        }

    def start(self, *services):
        for service in services:
            if service != "pushgateway":
                self._configure(service)
            flags = [self._moved(flag) for flag in COMPOSE["services"][service]["command"]]
            with open(self.folder / f"{service}.log", "wb") as log:
                process = subprocess.Popen([program(DEBIAN_NAMES[service]), *flags], stderr=log)
            self.callback(process.wait)
            self.callback(process.kill)
            wait_for(lambda service=service, process=process: self._is_ready(service, process))
        return self

    def url(self, service):
        return f"http://{self.addresses[service]}"

    def api(self, path, **parameters):
        status, body = get(f"{self.url('prometheus')}/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, (parameters, body)
        return json.loads(body)["data"]

    def query(self, expression):
        """Each series as (labels, value)."""
        return [(each["metric"], float(each["value"][1])) for each in self.api("query", query=expression)["result"]]

    def told_about(self, run):
        return [(receiver, body) for receiver, body in self.notifications if body["groupLabels"]["run"] == run]

    def _configure(self, service):
        path = shutil.copytree(ROOT / "deploy" / service, self.folder / service) / f"{service}.yml"
        config = yaml.safe_load(self._moved(path.read_text()))
        if service == "alertmanager":
            webhook = self.enter_context(http_server(self._note))
            for receiver in config["receivers"]:
                receiver["webhook_configs"] = [{"url": f"{webhook}/{receiver['name']}"}]
        path.write_text(yaml.safe_dump(config))

    def _note(self, method, path, headers, body):
        self.notifications.append((path.strip("/"), json.loads(body)))
        return 200, {}

    def _moved(self, text):
        for shipped, here in self._moves.items():
            text = text.replace(shipped, here)
        return text

    def _is_ready(self, service, process):
        assert process.poll() is None, (self.folder / f"{service}.log").read_text()
        try:
            return get(f"{self.url(service)}/-/ready")[0] == 200
        except OSError:
            return False
