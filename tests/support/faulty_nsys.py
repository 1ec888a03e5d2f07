"""Copies of the real nsys, in the current folder, that fail to start or whose importer is at fault."""

import shlex
import shutil
from pathlib import Path

from tests.support.runs import run

# The two ways in which the real one fails now and then, on a stream that it imports at the next try.
GIVES_UP = 'rm -f "$4"; echo "Import Failed with unexpected exception" >&2; exit 2'
CRASHES = 'truncate --size=1000 "$4"; kill -SEGV $$'


def failing_at_first(nsys, arguments, ending="exit 1"):
    """Its first call with arguments of this shell pattern ends so, and leaves the folder `failed`."""
    script, failed = Path("nsys").absolute(), shlex.quote(str(Path("failed").absolute()))
    first_start = f'case "$*" in {arguments}) mkdir {failed} 2>/dev/null && {{ {ending}; }};; esac'
    script.write_text(f'#!/bin/sh\n{first_start}\nexec {shlex.quote(str(nsys))} "$@"\n')
    script.chmod(0o755)
    return script


def importer_of(nsys):
    (importer,) = Path(nsys).parent.parent.glob("*/QdstrmImporter")
    return importer


def without_importer(nsys):
    target = Path(nsys).parent
    copy = Path("host", target.name).absolute()
    copy.parent.mkdir()
    run("cp", "-R", "--symbolic-link", target, copy)
    (copy / "nsys").unlink()
    return Path(shutil.copy(nsys, copy))


def with_importer(nsys, *, before=":", after=":", times=1):
    """An nsys whose first imports run shell code around the real importer. `$4` is the report."""
    real, copy = importer_of(nsys), without_importer(nsys)
    wrapper = copy.parent.parent / real.parent.name / real.name
    wrapper.parent.mkdir()
    wrapper.write_text(f"""#!/bin/sh
        real={shlex.quote(str(real))}
        cd {shlex.quote(str(Path.cwd()))}
        [ "$1" = --input-file ] && echo >>imports && [ "$(wc -l <imports)" -le {times} ] || exec "$real" "$@"
        {before}; "$real" "$@"; {after}
    """)
    wrapper.chmod(0o755)
    return copy
