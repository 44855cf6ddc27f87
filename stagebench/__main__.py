from stagebench.cli import main

main()
