"""Steps in a module that a worker can import."""

import os
import threading

import agentguard as ag

_lock = threading.Lock()  # Cannot be pickled, so the module must be imported rather than copied.


@ag.step(isolate="process")
def pid():
    with _lock:
        return os.getpid()


@ag.step(isolate="process")
def call(function, *args):
    return function(*args)


@ag.step(isolate="process")
async def call_async(function, *args):
    return await function(*args)


@ag.step(idempotent=True)
async def double(number):
    return 2 * number


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    @ag.step(isolate="process")
    async def scale(self, number):
        return self.factor * await double(number)


class Refused(Exception):
    def __init__(self, code, *, why):
        super().__init__(f"{code}: {why}")
        self.code = code
