"""The write path for steps, and everything that is derived from them. Start reading at `writer`."""
