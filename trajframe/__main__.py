from trajframe.cli.app import main

main()
