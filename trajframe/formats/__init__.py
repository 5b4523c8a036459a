"""Reading any source as a steps table, and writing other tools' formats."""
