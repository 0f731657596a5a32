"""A code-audit agent: it plans, scans and reports, inside a budget, and goes on where it stopped.

python docs/examples/audit.py [PATH] [--budget SECONDS] [--json] [--model-url URL --model NAME]

With the address of an OpenAI-compatible API, a model writes the report's summary. AUDIT_API_KEY is its key.
"""

import argparse
import ast
import asyncio
import collections
import dataclasses
import hashlib
import json
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

import httpx

import agentguard as ag
from agentguard.prediction import live

STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
HTTP_METHODS = ("get", "post", "put", "patch", "delete", "head", "options", "request")
NEED_TIMEOUT = {"urllib.request.urlopen", *(f"requests.{method}" for method in HTTP_METHODS)}
RISKY_CALLS = {
    "eval": ("eval", "runs a string as code"),
    "exec": ("exec", "runs a string as code"),
    "os.system": ("shell", "runs a command through the shell"),
    "pickle.load": ("pickle", "can run code hidden in its input"),
    "pickle.loads": ("pickle", "can run code hidden in its input"),
    "tempfile.mktemp": ("mktemp", "gives a name that another process can take first"),
}
FIRST_BATCH = 600


@dataclasses.dataclass(frozen=True)
class Source:
    """The step's argument, and so its identity in the run: an edited file is a new call."""

    path: str
    size: int
    changed_at: tuple[int, int]


@dataclasses.dataclass(frozen=True, order=True)
class Finding:
    path: str
    line: int
    rule: str
    message: str


def plan(root: Path) -> Iterator[Source]:
    for folder, subfolders, names in os.walk(root) if root.is_dir() else [(root.parent, [], [root.name])]:
        subfolders[:] = sorted(name for name in subfolders if (root, name) != (STANDARD_LIBRARY, "site-packages"))
        for path in (os.path.join(folder, name) for name in sorted(names) if name.endswith(".py")):
            if os.path.isfile(path):
                stat = os.stat(path)
                yield Source(path, stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns))


def problems(tree: ast.AST) -> Iterator[tuple[int, str, str]]:
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Call | ast.Import | ast.ImportFrom)]
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in nodes
        for alias in getattr(node, "names", ())
    }

    def dotted(node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{dotted(node.value)}.{node.attr}"
        return imported.get(node.id, node.id) if isinstance(node, ast.Name) else "…"

    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name, options = dotted(call.func), {keyword.arg: keyword.value for keyword in call.keywords}
        if name in RISKY_CALLS:
            yield call.lineno, RISKY_CALLS[name][0], f"{name}() {RISKY_CALLS[name][1]}"
        if getattr(options.get("shell"), "value", None) is True:
            yield call.lineno, "shell", f"{name}() with shell=True runs a command through the shell"
        if name in NEED_TIMEOUT and not options.keys() & {"timeout", None} and len(call.args) < 3:
            yield call.lineno, "no-timeout", f"{name}() with no timeout can wait for ever"


# In a process, because nothing else can stop the parser on a pathological file.
@ag.step(timeout=ag.learned(default=30), idempotent=True, isolate="process", size=lambda source: source.size)
def audit_file(source: Source) -> list[Finding]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(Path(source.path).read_bytes())
        return [Finding(source.path, *problem) for problem in problems(tree)]
    except (SyntaxError, ValueError, RecursionError, MemoryError, OSError) as error:
        line, why = getattr(error, "lineno", None) or 1, getattr(error, "msg", None) or repr(error)
        return [Finding(source.path, line, "unparsable", f"cannot be parsed: {why}")]


async def scan(sources: list[Source], done: dict[Source, list[Finding]]) -> None:
    def show_progress(ended: int, _: int | None) -> None:
        count, terminal = len(done) + ended, sys.stderr.isatty()
        if count % (10 if terminal else 250) == 0 or count == len(sources):
            print(f"scanned {count:,} of {len(sources):,}", end="\r" if terminal else "\n", file=sys.stderr)

    for batch in (sources[:FIRST_BATCH], sources[FIRST_BATCH:]):
        if done and batch and ag.remaining() > 20:
            # A service retrains in the background. A script is over too soon for that, so it asks.
            with ag.budget(name="learn", share=0.5, optional=True):
                print(await asyncio.to_thread(train_once), file=sys.stderr)
        result = await ag.scan(audit_file, batch, concurrency=os.cpu_count() or 2, on_progress=show_progress)
        done.update(result.done)
        for source, error in result.failed:
            print(f"left for next time: {source.path}: {error}", file=sys.stderr)
        if result.pending:
            break


def train_once() -> str:
    return "A trained model is serving." if live.state().trained_at else str(live.update_model())


def no_summary(error: Exception, *_: object) -> str:
    return f"The model gave no summary ({type(error).__name__}). Run it again to ask once more."


@ag.step(timeout=ag.learned(default=60), idempotent=True, fallback=no_summary)
async def summarize(url: str, model: str, findings: list[Finding]) -> str:
    counts = collections.Counter(finding.rule for finding in findings)
    samples = [f"{each.path}:{each.line}: {each.message}" for each in findings[:: len(findings) // 50 + 1]]
    prompt = f"Say in one paragraph what to fix first. Findings by rule: {dict(counts)}. Some of them: {samples}"
    headers = {"authorization": f"Bearer {key}"} if (key := os.environ.get("AUDIT_API_KEY")) else {}
    async with ag.http.guard(httpx.AsyncClient(base_url=url, headers=headers, timeout=None)) as client:
        body = {"model": model, "messages": [{"role": "user", "content": prompt}]}
        response = await client.post("chat/completions", json=body)
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


@dataclasses.dataclass
class Report:
    done: int = 0
    pending: int = 0
    findings: list[Finding] = dataclasses.field(default_factory=list)
    tier: str = "default"
    """What served the learned limit: default, profile or model."""
    summary: str = ""

    def __str__(self) -> str:
        counts = collections.Counter(finding.rule for finding in self.findings).most_common()
        left = f" {self.pending:,} files are left: run it again to go on." if self.pending else ""
        return "\n".join(
            [
                *(f"{each.path}:{each.line}: [{each.rule}] {each.message}" for each in self.findings),
                f"\n{len(self.findings):,} findings in {self.done:,} files.{left}",
                *(f"{count:7,} {rule}" for rule, count in counts),
                f"Learned limits were served by the {self.tier} tier{' (ONNX)' * (self.tier == 'model')}.",
                *([f"\n{self.summary}"] if self.summary else []),
            ]
        )


async def audit(root: Path, seconds: float, model_url: str | None, model: str) -> tuple[Report, ag.Budget]:
    report = Report()
    sources: list[Source] = []
    done: dict[Source, list[Finding]] = {}
    # The same folder under the same rules is the same run.
    run_id = "audit-" + hashlib.sha256(os.fsencode(root) + Path(__file__).read_bytes()).hexdigest()[:12]

    async with ag.resumable(run_id), ag.budget(seconds, name="audit", optional=True) as whole:
        with ag.budget(name="plan"):
            for report.pending, source in enumerate(plan(root), 1):
                sources.append(source)
                if report.pending % 5000 == 0:
                    ag.check()
        with ag.budget(name="scan", reserve=min(seconds / 3, 40) if model_url else min(seconds / 10, 2), optional=True):
            await scan(sources, done)
        report.done, report.pending = len(done), len(sources) - len(done)
        report.findings = sorted(finding for found in done.values() for finding in found)
        with ag.budget(name="report"):
            report.tier = (await asyncio.to_thread(live.state)).tier("audit_file")
            if model_url:
                try:
                    report.summary = await summarize(model_url, model, report.findings)
                except (httpx.HTTPError, httpx.InvalidURL, LookupError, ValueError) as error:
                    report.summary = f"The model's server gave no summary: {error!r}"
    return report, whole


def main() -> None:
    parser = argparse.ArgumentParser(description="Audit Python files for risky calls.")
    parser.add_argument("path", nargs="?", type=Path, default=STANDARD_LIBRARY, help="default: the standard library")
    parser.add_argument("--budget", type=float, default=120, metavar="SECONDS", help="default: 120")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--trace", action="store_true", help="send spans over OTLP (needs the otlp extra)")
    parser.add_argument(
        "--model-url", metavar="URL", help="an OpenAI-compatible API, such as http://localhost:11434/v1"
    )
    parser.add_argument("--model", metavar="NAME", help="the model there that writes the summary")
    options = parser.parse_args()
    if bool(options.model_url) != bool(options.model):
        sys.exit("audit: give --model-url and --model together")
    if not options.path.exists():
        sys.exit(f"audit: there is no such file or folder: {options.path}")
    if not options.budget > 0:
        sys.exit("audit: --budget must be above zero")
    try:
        if options.trace:
            ag.export_traces(service_name="audit")
        report, whole = asyncio.run(audit(options.path.resolve(), options.budget, options.model_url, options.model))
    except ag.AgentGuardError as error:
        sys.exit(f"audit: {error}")
    except KeyboardInterrupt:
        print("\naudit: interrupted; run it again to go on", file=sys.stderr)
        sys.exit(130)
    sys.stdout.reconfigure(errors="backslashreplace")
    print(json.dumps(dataclasses.asdict(report)) if options.json else report)
    print(f"\n{whole.timings}", file=sys.stderr if options.json else sys.stdout)


if __name__ == "__main__":
    main()
