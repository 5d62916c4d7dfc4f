"""What needs no model starts quickly, as it loads no large library."""

import json
import subprocess
import sys
from pathlib import Path

from kvcache.cli.app import app

LOG = Path(__file__).parent / "fixtures" / "audit-v1.jsonl"
LARGE = {"cupy", "llvmlite", "matplotlib", "numba", "numpy", "torch", "transformers"}
RUN = """
import json, sys
import kvcache
loaded = [list(sys.modules)]
from kvcache.cli.app import app
for line in json.loads(sys.argv[1]):
    assert not app(line, standalone_mode=False), line
    loaded.append(list(sys.modules))
print(json.dumps(loaded), file=sys.stderr)
"""


def test_import_help_and_audit(tmp_path):
    lines = [["--help"], *([command.callback.__name__, "--help"] for command in app.registered_commands)]
    lines += [["audit", str(LOG), *flags] for flags in ([], ["--json"], ["--html", str(tmp_path / "page.html")])]
    done = subprocess.run([sys.executable, "-c", RUN, json.dumps(lines)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Usage:") == len(lines) - 3
    steps = zip(["import kvcache", *lines], json.loads(done.stderr.splitlines()[-1]), strict=True)
    assert [(step, LARGE & set(modules)) for step, modules in steps if LARGE & set(modules)] == []
