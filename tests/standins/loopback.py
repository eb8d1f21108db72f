"""A small server and its load, as `python loopback.py serve|bench --port N`. They print as vLLM's do.

The server's speed is made up from its variables. It is slow to get ready, and has a worker in a session of its own.
"""

import os
import subprocess
import sys
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

IS_TUNED, FAULT = "AITER_CONFIG_GEMM_A4W4" in os.environ, os.environ.get("FAULT", "")


class Handler(BaseHTTPRequestHandler):
    asked = 0

    def do_GET(self):
        Handler.asked += 1
        self.send_response(200 if Handler.asked > 1 and FAULT != "never ready" else 503)
        self.end_headers()
        self.wfile.write(b"125" if IS_TUNED else b"100")


def serve(port):
    worker = subprocess.Popen(["sleep", "600"], start_new_session=FAULT != "crash")
    with open("pids", "a") as file:
        print(os.getpid(), worker.pid, file=file)
    if FAULT == "crash":
        sys.exit("out of memory")
    HTTPServer(("127.0.0.1", port), Handler).serve_forever()


def bench(port):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/v1/completions")
    answer = connection.getresponse()
    assert answer.status == 200 and not IS_TUNED
    speed = float(answer.read())
    if FAULT == "hang":
        open("loading", "w").close()
        os.execvp("sleep", ["sleep", "600"])
    print(f"Successful requests:    {9 if FAULT == 'loses' and speed > 100 else 10}")
    print(f"Output token throughput (tok/s):    {speed:.2f}\nPeak output token throughput (tok/s):    999.00")
    print(f"Median TTFT (ms):    30.00\nMedian TPOT (ms):    {1000 / speed:.2f}")


if __name__ == "__main__":
    {"serve": serve, "bench": bench}[sys.argv[1]](int(sys.argv[3]))
