"""Each row beside its peer, interleaved in one run: python -m benchmarks [ROW ...]"""

import argparse
import itertools

from benchmarks import blocking, durable, guards
from benchmarks.timing import alone, micros

# name: (title, how to measure, for each peer in turn the ratio to stay under)
ROWS = {
    "budget": ("Enter and leave a budget", (guards.budget,), [0.6]),
    "step": ("Successful step with timeout, retry and fallback", (guards.step,), [0.17, 0.5]),
    "traced": ("The same, with the OTel SDK recording", (guards.step, True), [0.45]),
    "learned": ("Step with a learned limit, history included", (guards.learned_step,), [2]),
    "thread": ("Blocking step that frees its caller", (blocking.in_a_thread,), [1.5]),
    "inline": ("Blocking step, inline", (blocking.inline,), [0.5]),
    "durable": ("Durable idempotent step, 1 KB, in sequence", (durable.in_sequence,), [0.22]),
    "concurrent": ("The same, 100 runs at once", (durable.at_once,), [0.06]),
    "resume": ("Resume past 10,000 steps", (durable.resume,), [0.03]),
    "estimate": ("One estimate, features and ONNX included", (guards.estimate,), [0.06]),
    "import": ("`from agentguard import budget, step`", (guards.importing,), [0.2]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    names = parser.parse_args().rows or ROWS
    if unknown := set(names) - ROWS.keys():
        parser.error(f"there is no row {min(unknown)!r}")
    print("| Work | Ours | Peer | Ours ÷ peer | Target |\n|---|---|---|---|---|")
    for name in names:
        title, how, targets = ROWS[name]
        (_, ours), *peers = alone(*how).items()
        for (peer, theirs), target in itertools.zip_longest(peers, targets):
            verdict = "" if target is None else f"{target}" if ours / theirs <= target else f"{target}, missed"
            print(
                f"| {title} | {micros(ours)} | {peer} {micros(theirs)} | {ours / theirs:.3f} | {verdict} |", flush=True
            )


if __name__ == "__main__":
    main()
