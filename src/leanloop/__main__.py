"""The entry point of the `leanloop` command and of train.py."""

import os
import sys
from collections.abc import Sequence
from functools import partial


def main(words: Sequence[str] | None = None, project: str | os.PathLike[str] | None = None) -> int:
    """Run a command and return its exit status. `project` is a folder, by default the working one."""
    words = sys.argv[1:] if words is None else list(words)
    # `watch` starts its command at once, and the other verbs' imports take half a second.
    if words[:1] == ["watch"]:
        from leanloop.cli.verbs import watch

        return watch.main(words[1:])
    from leanloop.cli import commands
    from leanloop.cli.project import find_project

    return commands.main(words, partial(find_project, "leanloop.recipe", project))


if __name__ == "__main__":
    sys.exit(main())
