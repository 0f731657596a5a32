"""Each row beside its peer, interleaved in one run: python -m benchmarks [ROW ...]"""

import argparse

from benchmarks import durable, guards
from benchmarks.timing import alone, micros

# name: (title, how to measure, the ratio to stay under)
ROWS = {
    "budget": ("Enter and leave a budget", (guards.budget,), 0.7),
    "step": ("Successful step with timeout, retry and fallback", (guards.step,), 0.25),
    "traced": ("The same, with the OTel SDK recording", (guards.step, True), 0.55),
    "learned": ("Step with a learned limit, history included", (guards.learned_step,), 2),
    "durable": ("Durable idempotent step, 1 KB, in sequence", (durable.in_sequence,), 0.25),
    "concurrent": ("The same, 100 runs at once", (durable.at_once,), 0.08),
    "resume": ("Resume past 10,000 steps", (durable.resume,), 0.05),
    "estimate": ("One estimate, features and ONNX included", (guards.estimate,), 0.2),
    "import": ("`from agentguard import budget, step`", (guards.importing,), 0.3),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    names = parser.parse_args().rows or ROWS
    if unknown := set(names) - ROWS.keys():
        parser.error(f"there is no row {min(unknown)!r}")
    print("| Work | Ours | Peer | Ours ÷ peer | Target | Also |\n|---|---|---|---|---|---|")
    for name in names:
        title, how, target = ROWS[name]
        (_, ours), (peer, theirs), *others = alone(*how).items()
        also = ", ".join(f"{other} {micros(value)}" for other, value in others)
        verdict = f"{target}" if ours / theirs <= target else f"{target}, missed"
        print(
            f"| {title} | {micros(ours)} | {peer} {micros(theirs)} | {ours / theirs:.3f} | {verdict} | {also} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
