from fsz.cli import main

main()
