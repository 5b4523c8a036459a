"""The steps table in memory: its schema, its spaces, its episode rules and its batches."""
