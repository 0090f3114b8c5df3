from padconv.cli.main import main

main()
