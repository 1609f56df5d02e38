"""The entry point of the `leanloop` command and of train.py."""

import os
import sys
from collections.abc import Sequence
from functools import partial

RECIPE = "leanloop.recipe"  # unless a project has its own


def main(words: Sequence[str] | None = None, project: str | os.PathLike[str] | None = None) -> int:
    """Run a command and return its exit status.

    `project` is a project's folder. By default it is the one around the working folder, if any.
    """
    words = sys.argv[1:] if words is None else list(words)
    # `watch` starts its command at once, and the other verbs' imports take half a second.
    if words[:1] == ["watch"]:
        from leanloop.cli.verbs import watch

        return watch.main(words[1:])
    if words[:1] == ["new"]:
        from leanloop.cli import new

        return new.main(words[1:], RECIPE)
    from leanloop.cli import commands
    from leanloop.cli.project import find_project

    return commands.main(words, partial(find_project, RECIPE, project))


if __name__ == "__main__":
    sys.exit(main())
