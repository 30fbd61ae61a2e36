"""The released names of two modules of `parsers.machine`, which other packages' families import."""
