from egressguard.cli.main import main

main()
