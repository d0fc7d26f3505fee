from tabir.cli import main

main()
