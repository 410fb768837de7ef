"""``python -m tango_safeloader``, by which torchrun starts ``run``."""

if __name__ == "__main__":  # `tango run -i` imports this file too.
    from tango_safeloader._cli.main import main

    main()
