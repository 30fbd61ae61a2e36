"""What exact histories remember: each reply's tokens, and how a later history is found to repeat it."""
