import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

SCRIPT = Path(__file__).parents[2] / "samples" / "screenshot.py"


@pytest.mark.slow
def test_the_screenshot_shows_the_origin_and_fetches_nothing(tmp_path):
    subprocess.run([sys.executable, SCRIPT, "-o", "."], cwd=tmp_path, check=True)
    svg = (tmp_path / "screenshot.svg").read_text("utf-8")
    assert "aten.addmm←origin" in "".join(ElementTree.fromstring(svg).itertext())
    assert re.findall(r'https?://[^"]*', svg) == ["http://www.w3.org/2000/svg"]
