from tests.helpers import heads_of


def flags(case):
    """What `convert_torch_ckpt` must be told about a reference checkpoint."""
    heads = heads_of(case).get("num_heads")
    return [] if heads is None else ["--num-heads", heads]
