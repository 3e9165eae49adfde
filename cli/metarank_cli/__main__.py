from metarank_cli.main import main

main()
