"""`jaxmp selftest`: checks that need no download, for the devices of the user's own machine."""

PARTS = ("attention", "meshes", "runners", "packing", "experts", "axes", "resume", "speed")
