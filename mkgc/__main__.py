from mkgc.cli.main import main

main()
