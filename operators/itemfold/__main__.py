from itemfold.cli.main import main

main(prog_name="itemfold")
