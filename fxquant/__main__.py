from fxquant.cli import main

main(prog_name="fxquant")
