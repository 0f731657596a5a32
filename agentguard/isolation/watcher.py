"""The program that ends our trees and removes our folders if we die without doing so.

It reads what to watch from a pipe, which closes however we die. It starts without site-packages, and loads what it
needs from the folders in its arguments only if there is something to end.
"""

import marshal
import sys
import time


def main() -> None:
    watched = {}
    while True:
        try:
            mark, entry = marshal.load(sys.stdin.buffer)
        except EOFError:
            break
        if entry is None:
            watched.pop(mark, None)
        else:
            watched[mark] = entry
    if not watched:
        return

    import importlib
    import shutil

    sys.path += sys.argv[1:]
    trees = importlib.import_module("trees")
    if not all(root for _, root, _ in watched.values()):
        time.sleep(0.05)  # It was being started, and shows its mark only once it has been.
    trees.end(trees.Tree(mark, born, root) for mark, (born, root, _) in watched.items())
    for _, _, folder in watched.values():
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
