from citadel.cli.app import main

main()
