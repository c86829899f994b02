from kilnc.cli import main

main()
