"""Training any NNX module.

`trainer` checks a run's options and makes a `job`, which `loop` runs. The loop takes batches from `feed`, passes them
to a `step`, watches for `divergence`, and keeps checkpoints and logs in a `run_folder`.
A `step` holds the optimiser state and calls the compiled `program`, which is a pure function.
"""
