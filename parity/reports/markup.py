"""HTML tags, in which text stays text."""

import html

from parity.reports.format import printable


class Markup(str):
    """Text that is already HTML. Any other is escaped on its way into a tag."""


def tag(name: str, *children: str, **attributes: str | bool) -> Markup:
    def escaped(text: str) -> str:
        return text if isinstance(text, Markup) else html.escape(printable(text))

    spelled = "".join(
        f" {key.rstrip('_').replace('_', '-')}" + ("" if value is True else f'="{escaped(str(value))}"')
        for key, value in attributes.items()
        if value is not False
    )
    return Markup(f"<{name}{spelled}>{''.join(map(escaped, children))}</{name}>")
