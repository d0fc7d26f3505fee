"""Creates folders that are as sensitive as the records, with a notice that warns against passing them on."""

from pathlib import Path

from tabir_core.storage import write_file, writing

NOTICE = "PRIVATE.txt"


def make_private(folder: Path, holds: str) -> None:
    """Creates a folder that only its owner can open. `holds` describes its contents, for the notice in it."""
    if (folder / NOTICE).exists():
        return
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
    text = f"This folder is private. It holds {holds}.\nEpsilon does not cover it: guard it as you do the records, "
    write_file(folder / NOTICE, text + "and leave it out of whatever you pass on.\n", mode=0o600)
