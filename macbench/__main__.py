from macbench.cli.main import main

main()
