"""Runs `dataperf demo`, and draws its last lines as the README's picture."""

import io
import re
import subprocess
import tempfile
from pathlib import Path

from rich.console import Console

with tempfile.TemporaryDirectory() as folder:
    said = subprocess.run(["dataperf", "demo"], cwd=folder, check=True, capture_output=True, text=True).stdout
console = Console(record=True, width=118, file=io.StringIO(), markup=False, highlight=False)
console.print("\n\n".join(said.rstrip().split("\n\n")[-2:]))
picture = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="dataperf demo"), flags=re.DOTALL)
(Path(__file__).parent.parent / "docs/demo.svg").write_text(picture, encoding="utf-8")
