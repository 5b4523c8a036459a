"""`as_steps` has moved to `formats.memory`."""

from trajframe.formats.memory import as_steps as as_steps
