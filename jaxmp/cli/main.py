"""`jaxmp`."""

import click

from jaxmp import __version__
from jaxmp.cli.chat import chat
from jaxmp.cli.check import check
from jaxmp.cli.common import CONTEXT
from jaxmp.cli.demo import demo
from jaxmp.cli.evaluate import evaluate
from jaxmp.cli.explain import explain
from jaxmp.cli.forecast import forecast
from jaxmp.cli.generate import generate
from jaxmp.cli.plan import plan
from jaxmp.cli.selftest import selftest
from jaxmp.cli.train import train


@click.group(
    commands=[demo, train, evaluate, generate, chat, forecast, check, plan, explain, selftest],
    context_settings=CONTEXT,
)
@click.version_option(__version__, prog_name="jaxmp")
def main() -> None:
    """Run PyTorch-born transformers on any JAX device mesh. To convert checkpoints, see convert_torch_ckpt."""
