"""Optional dependencies."""

import importlib.util
import shlex
import shutil
import sys


def install_command(requirement: str) -> str:
    """The command that adds a package to the environment that macbench runs in."""
    if importlib.util.find_spec("pip") or not shutil.which("uv"):
        return shlex.join([sys.executable, "-m", "pip", "install", requirement])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, requirement])
