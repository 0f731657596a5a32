"""Put the page together. The live page and the report differ only in where data and the chart library come from."""

import base64
import hashlib
import json
from importlib import import_module
from importlib.resources import files
from string import Template
from types import ModuleType

from agentguard import needs_extra

_SCRIPTS = (
    "format",
    "elements",
    "morph",
    "tables",
    "charts",
    "overview",
    "limits",
    "capacity",
    "runs",
    "timeline",
    "plans",
    "app",
)


def _static(name: str) -> str:
    return (files("agentguard_dashboard") / "static" / name).read_text(encoding="utf-8")


def _plotly() -> ModuleType:
    with needs_extra("dashboard"):
        return import_module("plotly.offline")


def chart_library() -> str:
    return str(_plotly().get_plotlyjs())


def chart_library_name() -> str:
    return f"plotly-{_plotly().get_plotlyjs_version()}.js"


def to_json(value: object) -> str:
    """JSON that is also safe inside a script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def live_page() -> str:
    library = f'<link id="chart-library" rel="preload" as="script" href="/{chart_library_name()}">'
    return _page(library, "'self'", "null", connect="'self'")


def report_page(views: object) -> str:
    library = chart_library()
    return _page(f"<script>{library}</script>", _allowed(library), to_json(views), connect="'none'")


def _page(library: str, library_source: str, data: str, *, connect: str) -> str:
    script = '"use strict";\n' + "\n".join(_static(f"{name}.js") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {library_source} {_allowed(script)}; connect-src {connect}; "
        "style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    return Template(_static("page.html")).substitute(
        policy=policy, style=_static("style.css"), library=library, data=data, script=script
    )


def _allowed(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
