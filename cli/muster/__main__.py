from muster.main import main

main()
