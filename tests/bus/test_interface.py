import re
from pathlib import Path

import planbus


def test_no_service_uses_the_raw_connection_or_subjects_of_the_bus():
    raw = re.compile(r"bus\.(connection|js|subjects|listeners)\b|\.subject\.r?(split|partition)")
    files = Path(planbus.__file__).parent.rglob("*.py")
    lines = [(path.name, line) for path in files for line in path.read_text("utf-8").splitlines()]
    assert [(name, line) for name, line in lines if raw.search(line) and " import " not in line] == []
