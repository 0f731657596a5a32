import pytest


@pytest.fixture(params=["asyncio", "uvloop", "trio"])
def every_loop(request):
    """Use as ``every_loop(main)``."""
    import anyio

    backend = "trio" if request.param == "trio" else "asyncio"
    options = {"use_uvloop": True} if request.param == "uvloop" else {}
    return lambda main: anyio.run(main, backend=backend, backend_options=options)
