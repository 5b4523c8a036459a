"""Work on whole stores."""
