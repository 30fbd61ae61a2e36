"""The lexer and state machine that run every family."""
