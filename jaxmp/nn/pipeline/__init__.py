"""The runner of a `Stack` on a mesh with stages. `jaxmp.sharding.schedule` says which stage runs what, and when."""
