"""Cheaper ways to write and read prometheus_client's metrics. They use its private fields."""
