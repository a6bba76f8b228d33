"""The command line. Commands import JAX only once they run, so that `--help` is quick."""
