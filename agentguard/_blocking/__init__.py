"""The library for code with no event loop. It adds no rules: it drives the coroutines of the other packages."""
