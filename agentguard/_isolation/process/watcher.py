"""The program that ends our trees and removes our folders if we die without doing so.

It reads what to watch from a pipe, which closes however we die. It starts without site-packages, and loads what it
needs from the folders in its arguments only if there is something to end.
"""

import io
import marshal
import os
import sys
import time

WITHDRAWN = ".gone"
"""Added to the name of a folder that is being deleted."""


def main() -> None:
    watched: dict[str, tuple[float, int, str]] = {}
    # Each message is written whole, and a read takes all that the pipe holds.
    while data := os.read(0, 1 << 20):
        messages = io.BytesIO(data)
        while messages.tell() < len(data):
            mark, entry = marshal.load(messages)
            if entry is None:
                watched.pop(mark, None)
            else:
                watched[mark] = entry
        time.sleep(0.02)  # In batches, so that a message does not cost its sender a wake-up.
    if not watched:
        return

    import importlib
    import shutil

    sys.path += sys.argv[1:]
    trees = importlib.import_module("tree")
    if not all(root for _, root, _ in watched.values()):
        time.sleep(0.05)  # It was being started, and shows its mark only once it has been.
    left = [trees.Tree(mark, born, root) for mark, (born, root, _) in watched.items()]
    trees.end_trees(left, start_thread=lambda name, work: work())
    for _, _, folder in watched.values():
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            shutil.rmtree(folder + WITHDRAWN, ignore_errors=True)


if __name__ == "__main__":
    main()
