"""Teaches the API pages the conventions of this package's docstrings."""

import re
from typing import Any

import griffe


class Conventions(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        # Only under the plural heading is a doctest rendered as code.
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """Lists the public fields, each with the comment beside it, unless the docstring does."""
        if not cls.docstring or "\nAttributes:\n" in cls.docstring.value:
            return
        fields = [
            f"    {name}: {_comment(field)}"
            for name, field in cls.attributes.items()
            if not name.startswith("_") and not field.docstring
        ]
        if fields:
            cls.docstring.value += "\n".join(["\n\nAttributes:", *fields])

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        """Hides private arguments, and a constructor that cannot be called without one."""
        if (init := cls.members.get("__init__")) is None:
            return
        if any(own.name.startswith("_") and own.required for own in init.parameters):
            del cls.members["__init__"]
        else:
            public = (own for own in init.parameters if not own.name.startswith("_"))
            init.parameters = griffe.Parameters(*public)


def _comment(field: griffe.Attribute) -> str:
    if "property" in field.labels:
        return "A property."
    if field.annotation is None:  # A member of an enum.
        return f"`{field.value}`"
    return field.source.partition("  # ")[2]
