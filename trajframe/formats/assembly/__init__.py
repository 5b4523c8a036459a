"""What every layout ends in: rows in their roles, cut into episodes and held against the evidence."""
