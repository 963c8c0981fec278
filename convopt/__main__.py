from convopt.cli.main import main

main(prog_name="convopt")
