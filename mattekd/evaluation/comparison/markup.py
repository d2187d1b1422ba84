"""Filling the templates. Whatever goes into one is escaped, so a file's name stays text."""

import jinja2

from mattekd.evaluation.comparison.report import counted, figure

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("mattekd.evaluation.comparison"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"counted": counted, "figure": figure}


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)
