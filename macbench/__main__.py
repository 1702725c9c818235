import gc
import sys


def main() -> None:
    # Imports and logs make many objects and next to no cycles, so the collector's usual rounds find nothing.
    gc.set_threshold(50_000)
    try:
        # Importing takes long enough for a Ctrl-C to land in it.
        from macbench.cli import main as cli

        cli.main()
    except KeyboardInterrupt:
        print("macbench: Interrupted.", file=sys.stderr)
        sys.exit(130)
    finally:
        gc.freeze()  # or the interpreter would walk them all again on its way out


if __name__ == "__main__":
    main()
