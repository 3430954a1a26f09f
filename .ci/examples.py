"""Runs a Markdown page's `bash` and `python` blocks, in order, in the current folder. Other blocks are not run."""

import re
import subprocess
import sys
from pathlib import Path

INTERPRETERS = {"bash": ["bash", "-euc"], "python": [sys.executable, "-c"]}

blocks = re.findall(r"^```(bash|python)\n(.*?)^```", Path(sys.argv[1]).read_text("utf-8"), re.MULTILINE | re.DOTALL)
if not blocks:
    sys.exit(f"{sys.argv[1]} has no examples")
for language, code in blocks:
    print(code, flush=True)
    subprocess.run([*INTERPRETERS[language], code], check=True)
