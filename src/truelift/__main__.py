from truelift.cli import main

main()
