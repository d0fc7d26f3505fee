"""Pages for people to read: each one HTML file that opens offline, runs no script and escapes all text."""

from typing import Any

import jinja2


def render(package: str, template: str, **values: Any) -> str:
    """The template is in that package's `templates` folder, and may extend `page.html`."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader(__name__, ".")])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template).render(**values)
