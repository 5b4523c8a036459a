"""The former home of `as_steps`."""

from trajframe.formats.layouts.memory import as_steps as as_steps
