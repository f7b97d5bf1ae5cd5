from rawmask._cli import main

main(prog_name="rawmask")
