"""A stand-in for JupyterHub's proxy, on loopback.

As jupyter-server-proxy does, it takes its prefix off the path, names it in a header, passes on the
hub's own `Host` and `Origin`, and answers with a page of its own if the server does not.
"""

import http.client
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith(f"{proxy.prefix}/"):
            return self.send_error(404)
        headers = {name.lower(): value for name, value in self.headers.items()}
        headers |= {"host": "hub.invalid", "x-forwarded-prefix": proxy.prefix}
        headers |= {"authorization": "Basic the-hubs-own"}
        if "origin" in headers:
            headers["origin"] = "https://hub.invalid"
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", proxy.target)) as server:
                server.request(self.command, self.path.removeprefix(proxy.prefix), body, headers)
                answer = server.getresponse()
                content = answer.read()
        except OSError:
            return self.send_error(500)
        if proxy.loses_answers and "/api/command" in self.path:
            return self.send_error(504)
        self.send_response(answer.status)
        for name, value in answer.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        return self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def proxy_to(port):
    """While `loses_answers` is set, a command reaches the server but its answer does not return."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as proxy:
        proxy.target, proxy.prefix, proxy.loses_answers = port, f"/user/ada/proxy/{port}", False
        proxy.address = f"http://127.0.0.1:{proxy.server_port}{proxy.prefix}/"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
