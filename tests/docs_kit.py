"""Runs the Python examples of a page of the manual. Its blocks share their names."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_page(name, replacements=()):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.DOTALL))
    for old, new in replacements:
        assert old in code
        code = code.replace(old, new)
    names = {"__name__": __name__}
    exec(compile(code, name, "exec"), names)
    return names
