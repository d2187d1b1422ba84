"""Rewrite the tables of docs/settings.md from the settings' own descriptions."""

from pathlib import Path

from mattekd.config.arguments import as_typed
from mattekd.config.sections import flag
from mattekd.config.settings import SECTIONS

PAGE = Path(__file__).parents[1] / "docs/settings.md"
_MARKER = "<!-- Written by scripts/settings_table.py from here on. -->\n"


def page() -> str:
    lines = [PAGE.read_text().partition(_MARKER)[0] + _MARKER.rstrip()]
    for section in SECTIONS:
        lines += ["", f"## {section.__doc__}", "", "| flag | default | meaning |", "|---|---|---|"]
        for name, schema in section.describe().items():
            default = schema.get("default")
            shown = (
                "" if default is None else "off" if default is False else f"`{as_typed(default)}`"
            )
            about = " ".join(schema["description"].split())
            if choices := ", ".join(f"`{choice}`" for choice in schema.get("enum", ())):
                about += f" The choices are {choices}."
            if 1 < schema.get("maximum", 0) < 10**9:
                about += f" The limit is {schema['maximum']:,}."
            lines.append(f"| `{flag(name)}` | {shown} | {about} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
