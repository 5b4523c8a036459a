"""Steps in other tools' formats."""
