"""Paths as users type them."""

import os
import subprocess
import sys


def test_a_path_that_the_locale_cannot_spell_gives_one_line(tmp_path):
    (tmp_path / "recipe.yaml").write_text("unlabeled: été\n", "utf-8")
    result = subprocess.run(
        [sys.executable, "-m", "mattekd", "train", "--config=recipe.yaml"],
        cwd=tmp_path,
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "line 1" in line
    assert r"'\xe9t\xe9' is no file name in ascii" in line
