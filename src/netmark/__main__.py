from netmark.cli import main

main()
