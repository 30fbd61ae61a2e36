"""The checks. Each takes the `Subject`, and returns a sentence on what held or raises a finding."""
