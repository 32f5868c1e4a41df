"""A fake of the Ray dashboard and Serve APIs. KubeRay uses it as its HTTP proxy, so it resolves no name."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


class RayDashboard(ThreadingHTTPServer):
    """Reports every application as running, and every job too, until its ID is in `succeeded_job_ids`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.succeeded_job_ids = set()


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        _, is_job, job_id = self.path.partition("/api/jobs/")
        if is_job:
            status = "SUCCEEDED" if job_id in self.server.succeeded_job_ids else "RUNNING"
            body = {"status": status, "stopped": True}
        else:
            body = {"applications": {"main": {"status": "RUNNING", "deployments": {}}}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serve_ray_dashboard():
    with RayDashboard() as dashboard:
        Thread(target=dashboard.serve_forever, daemon=True).start()
        try:
            yield dashboard
        finally:
            dashboard.shutdown()
