def platform() -> str | None:
    return None
