from cumulus_scheduler.cli import main

main()
