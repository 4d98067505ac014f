"""What a command prints: progress and results on stdout, errors on stderr."""

import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import RLock

from tqdm import tqdm

# On a CPU, torch and oneDNN say it in words only.
OUT_OF_MEMORY = "MemoryError|allocate memory|bad_alloc|could not create a primitive'"
# Shown on a terminal only, and only once the work has taken a second.
progress_bar = partial(tqdm, disable=None, leave=False, delay=1, smoothing=0.01, file=sys.stdout)
tqdm.set_lock(RLock())  # its own lock starts a process, which warns of a leak when a run is stopped


@contextmanager
def short_errors() -> Iterator[None]:
    """What the user can mend ends in a message, not in a traceback."""
    # A file's name may not be valid text, and a log file should get each line at once.
    sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not re.search(OUT_OF_MEMORY, repr(error)):
            raise
        sys.exit("error: out of memory: lower --batch-size or --image-size")
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from the last epoch.")
        sys.exit(130)


@contextmanager
def going_on(notice: str) -> Iterator[None]:
    """If the work fails, say why in one line, and go on without it."""
    try:
        yield
    except Exception as error:  # a compiler, a driver or an edited model can raise anything
        print(f"{notice}: {textwrap.shorten(str(error) or repr(error), 600)}", file=sys.stderr)


def table(header: list[str], rows: list[list[str]]) -> str:
    """Padded, so that it reads well in a terminal too."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = [" | ".join(map(str.ljust, cells, widths)) for cells in [header, rule, *rows]]  # noqa: B912
    return "\n".join(f"| {line} |" for line in lines)
