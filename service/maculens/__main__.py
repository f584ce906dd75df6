from maculens.cli import main

main()
