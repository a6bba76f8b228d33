"""The mixture-of-experts layer.

`routing` chooses each token's experts. `dispatch` takes the tokens to the devices that hold those, where `mlps`
multiplies each by its own expert's weights. `usage` reports the load, and makes the balance loss of it.
"""
