"""Rewrite the tables of docs/settings.md from the settings' own descriptions."""

from dataclasses import fields
from pathlib import Path

from mattekd.config.settings import SECTIONS, flag

PAGE = Path(__file__).parents[1] / "docs/settings.md"
_MARKER = "<!-- Written by scripts/settings_table.py from here on. -->\n"


def page() -> str:
    lines = [PAGE.read_text().partition(_MARKER)[0] + _MARKER.rstrip()]
    for section in SECTIONS:
        lines += ["", f"## {section.__doc__}", "", "| flag | default | meaning |", "|---|---|---|"]
        for option in fields(section):
            default = option.default
            shown = "" if default is None else "off" if default is False else f"`{default}`"
            choices = ", ".join(f"`{choice}`" for choice in option.metadata["choices"])
            about = option.metadata["about"].replace("<", "&lt;").replace("*", r"\*")
            lines.append(f"| `{flag(option.name)}` | {shown} | {f'{about} {choices}'.strip()} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
