from jaxmp.cli.main import main

main(prog_name="jaxmp")
