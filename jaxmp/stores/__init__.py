"""Object stores.

As in Orbax, TensorStore streams the arrays, and `etils.epath` and its clients move the other files.
"""
