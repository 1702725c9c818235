import sys


def main() -> None:
    try:
        # Importing takes long enough for a Ctrl-C to land in it.
        from macbench.cli import main as cli

        cli.main()
    except KeyboardInterrupt:
        print("macbench: Interrupted.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
