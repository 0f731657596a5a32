"""Blocking code in real Flask, Django and smolagents programs."""

import subprocess
import sys
import threading
import urllib.error
import urllib.request

import flask
import pytest
from werkzeug.serving import make_server

from agentguard import sync as ag
from agentguard.http import WSGIBudgetMiddleware
from tests.support import ROOT, run_script


def test_a_flask_view_answers_on_time_and_pays_once():
    app, paid, release = flask.Flask("shop"), [], threading.Event()
    app.wsgi_app = WSGIBudgetMiddleware(app.wsgi_app, max_seconds=60)

    @ag.step
    def pay(order: str) -> str:
        paid.append((order, flask.request.args["user"]))  # The request reaches the step's thread.
        return "paid"

    @ag.step(idempotent=True)
    def recommend() -> str:
        release.wait()
        return "socks"

    @app.get("/<order>")
    def checkout(order):
        with ag.resumable(order):
            return f"{pay(order)}, {recommend()}"

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever).start()

    def get(milliseconds):
        url, headers = f"http://127.0.0.1:{server.port}/41?user=ann", {"agentguard-timeout-ms": milliseconds}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, headers=headers)) as response:
            return response.read()

    try:
        with pytest.raises(urllib.error.HTTPError, match="504"):
            get("3000")
        release.set()
        assert get("60000") == b"paid, socks"
    finally:
        release.set()
        server.shutdown()
    assert paid == [("41", "ann")]


DJANGO = """
    import sys, threading
    import django
    from django.conf import settings

    settings.configure(
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["testserver"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}},
    )
    django.setup()
    from django.db import connection, models, transaction
    from django.http import JsonResponse
    from django.test import Client
    from django.urls import path
    from agentguard import sync as ag

    class Order(models.Model):
        name = models.TextField()
        class Meta:
            app_label = "shop"

    with connection.schema_editor() as editor:
        editor.create_model(Order)

    @ag.step(timeout=60)
    def place(name: str, in_stock: bool) -> bool:
        with transaction.atomic():
            Order.objects.create(name=name)
            if not in_stock:
                raise ag.NotPerformed("out of stock")
        return threading.current_thread() is threading.main_thread()

    @ag.step(isolate="inline", idempotent=True, timeout=60)
    def count() -> int:
        return Order.objects.count()

    @ag.budget(60)
    def inside(request, name):
        with ag.resumable(name):
            try:
                return JsonResponse(place(name, name != "gone"), safe=False)
            except ag.NotPerformed:
                return JsonResponse("refused", safe=False)

    @ag.budget(60)
    def around(request):
        with transaction.atomic():
            Order.objects.create(name="draft")
            seen = count()
            names = ag.scan(lambda order: order.name, Order.objects.order_by("id")).done
            transaction.set_rollback(True)
        return JsonResponse([seen, [name for _, name in names]], safe=False)

    urlpatterns = [path("around", around), path("<name>", inside)]
    client = Client()
    print(*(client.get(url).json() for url in ["/socks", "/socks", "/gone", "/around"]))
    print(list(Order.objects.values_list("name", flat=True)))
"""


def test_a_django_view_has_a_transaction_inside_a_step_and_one_around_an_inline_step():
    assert run_script(DJANGO) == (0, "False False refused [2, ['socks', 'draft']]\n['socks']\n")


def test_the_smolagents_example_is_short_and_resumes():
    example = ROOT / "docs/examples/smolagents_agent.py"
    first, second = (subprocess.check_output([sys.executable, example], text=True) for _ in range(2))
    assert (first, second) == ("sending the mail\nThe team knows.\n", "The team knows.\n")
    assert len(example.read_text().splitlines()) < 30
