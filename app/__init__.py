"""The Prefrontal server. docs/development.md says how its parts fit together."""
