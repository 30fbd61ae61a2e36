"""Probes, metrics, the model list, tokenizing, the playground, and the routes for routers and operators."""
