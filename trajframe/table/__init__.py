"""The steps table: its schema, its episodes and its store."""
