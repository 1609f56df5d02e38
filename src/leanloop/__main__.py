import sys
from importlib import import_module

from leanloop import has_part


def main() -> int:
    # `watch` starts its command at once, and the other verbs' imports take half a second.
    if sys.argv[1:2] == ["watch"] and has_part("tools"):
        return int(import_module("leanloop.tools.watch").main(sys.argv[2:]))
    return int(import_module("leanloop.cli").main())


if __name__ == "__main__":
    sys.exit(main())
