"""`python -m planbus`."""

from planbus.cli import main

if __name__ == "__main__":
    main()
