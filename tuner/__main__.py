"""The program. It takes over Ctrl-C before it imports anything that is slow."""

from tuner.support import handover, interrupts  # noqa: F401 (the first notes the signals that we were given)


def main() -> None:
    interrupts.exit_at_once()
    from tuner import cli

    cli.main()


if __name__ == "__main__":
    main()
