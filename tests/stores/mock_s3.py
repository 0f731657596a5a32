"""moto's S3 server on a loopback port: python mock_s3.py PORT"""

import io
import logging
import sys
import threading

from moto.server import create_backend_app
from werkzeug.serving import run_simple
from werkzeug.wrappers import Request, Response


def main():
    moto = create_backend_app("s3")
    turn = threading.Lock()

    @Request.application
    def one_at_a_time(request):
        # S3 checks a condition and writes in one step, and moto in two. The body is read first, so that a paused
        # client holds up nobody else.
        body = request.get_data()
        with turn:
            return Response.from_app(moto, {**request.environ, "wsgi.input": io.BytesIO(body)}, buffered=True)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    run_simple("127.0.0.1", int(sys.argv[1]), one_at_a_time, threaded=True)


if __name__ == "__main__":
    main()
