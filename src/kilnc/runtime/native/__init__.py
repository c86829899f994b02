"""Native code in this process: linking and loading it, its memory, and the thread pool."""
