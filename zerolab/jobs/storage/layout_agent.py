"""Runs in the administrator's file pod, as `python -c`, and gives each member their folders.

It takes a JSON object with `members`, and `had_members` for a lab that still has one folder for
all. Every step can be repeated after an interruption. Standard library only.
"""

import json
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

SHARED = Path("/shared")
RESERVED = ("members", "former-members", "common")
_LINK = ".partial-link-"
STAYING = ("runs", "uploads", "cache", "models", "lost+found", *RESERVED)


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings_in(inner)


def read_json(file: Path) -> object:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError):  # a submission that was cut off
        return {}


class Layout:
    def __init__(self, root: Path, members: list[str]) -> None:
        self.root, self.members = root, members
        self.mark = root / ".layout"
        self.ownerless = root / "common/admin"

    def home(self, member: str) -> Path:
        return self.root / "members" / member

    def arrange(self, had_members: bool) -> None:
        if not self.mark.exists():
            for name in RESERVED:
                if (self.root / name).exists():
                    (self.root / name).rename(self.root / f"{name}-before-0.2")
                    print(f"/shared/{name} is now /shared/{name}-before-0.2")
            owners = {self.owner_of(run) for run in self.root.glob("runs/*/*")}
            self.note("dividing" if had_members or owners & set(self.members) else "2")
        self.retire_those_who_left()
        for folder in self.ownerless, self.root / "models":
            folder.mkdir(parents=True, exist_ok=True)
        for member in self.members:
            for name in "common", "models", "data", "home":
                (self.home(member) / name).mkdir(parents=True, exist_ok=True)
            (self.root / "common" / member).mkdir(exist_ok=True)
        if self.mark.read_text() == "dividing":
            self.finish_links()
            self.hand_out_runs()
            self.publish_ownerless()
            self.note("2")

    def note(self, state: str) -> None:
        (draft := self.root / ".partial-layout").write_text(state)
        draft.replace(self.mark)

    def retire_those_who_left(self) -> None:
        for home in sorted(self.root.glob("members/*")):
            if home.name in self.members:
                continue
            name = f"{home.name}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}"
            (kept := self.root / "former-members" / name).mkdir(parents=True)
            if (published := self.root / "common" / home.name).exists():
                published.rename(kept / "common")
            home.rename(kept / "private")
            print(f"The files of {home.name} are now in /shared/former-members/{name}")

    def owner_of(self, run: Path) -> str:
        content = read_json(run / "contract/run.json")
        submission = content.get("submission") if isinstance(content, dict) else None
        return str((submission or {}).get("user", "admin"))

    def inputs_of(self, run: Path) -> Iterator[Path]:
        """Uploads, token files and other runs' files, relative to the top."""
        for file in run / "contract/run.json", *run.glob("tokens/*.json"):
            for path in map(Path, strings_in(read_json(file))):
                parts = path.parts[2:] if path.is_relative_to(SHARED) else ()
                if ".." in parts:
                    continue
                if parts[:1] == ("uploads",) and parts[1:]:
                    yield Path(*parts[:2])
                elif parts[:2] == ("cache", "tokens") and parts[2:]:
                    yield Path(*parts[:3])
                elif parts[:1] == ("runs",) and parts[2:]:
                    yield Path(*parts)

    def hand_out_runs(self) -> None:
        runs = {
            run.relative_to(self.root): self.owner_of(run) for run in self.root.glob("runs/*/*")
        }
        users: dict[Path, set[str]] = defaultdict(set)
        for run, owner in runs.items():
            for path in self.inputs_of(self.root / run):
                if runs.get(Path(*path.parts[:3])) != owner:
                    users[path].add(owner)
        for path, owners in sorted(users.items()):
            for member in sorted(owners & set(self.members)):
                # A link between two people's files would let one change the other's.
                is_only_user = len(owners) == 1 and path.parts[0] != "runs"
                (self.move if is_only_user else self.copy)(path, member)
        for run, owner in runs.items():
            if owner in self.members:
                self.move(run, owner)

    def move(self, path: Path, member: str) -> None:
        """The administrator keeps a link at the old place."""
        old, new = self.root / path, self.home(member) / path
        if old.is_symlink() or not old.exists():
            return
        new.parent.mkdir(parents=True, exist_ok=True)
        link = old.with_name(f"{_LINK}{old.name}")
        link.symlink_to(Path(*[".."] * (len(path.parts) - 1), new.relative_to(self.root)))
        old.rename(new)
        link.rename(old)

    def finish_links(self) -> None:
        """Those of moves that were cut off."""
        for folder in "runs/*", "uploads", "cache/tokens":
            for link in list(self.root.glob(f"{folder}/{_LINK}*")):
                if (old := link.with_name(link.name.removeprefix(_LINK))).exists():
                    link.unlink()
                else:
                    link.rename(old)

    def copy(self, path: Path, member: str) -> None:
        old, new = self.root / path, self.home(member) / path
        if old.exists() and not new.exists():
            new.parent.mkdir(parents=True, exist_ok=True)
            draft = new.with_name(f".partial-{new.name}")
            options = ["--archive", "--reflink=auto", "--no-target-directory"]
            subprocess.run(["cp", *options, old.resolve(), draft], check=True)
            draft.rename(new)

    def publish_ownerless(self) -> None:
        """Everyone gets folders of their own at the old places, with a link to each entry."""
        for old in sorted(self.root.iterdir()):
            new = self.ownerless / old.name
            is_ours = old.name in STAYING or old.name.startswith((".layout", ".partial-", ".nfs"))
            if not (is_ours or new.exists() or new.is_symlink()):
                old.rename(new)
        for top in self.ownerless.iterdir():
            for place in self.root, *map(self.home, self.members):
                is_folder = top.is_dir() and not top.is_symlink()
                if is_folder:
                    (place / top.name).mkdir(exist_ok=True)
                for entry in top.iterdir() if is_folder else [top]:
                    link = place / entry.relative_to(self.ownerless)
                    up = [".."] * is_folder
                    if not (link.exists() or link.is_symlink()):
                        link.symlink_to(Path(*up, entry.relative_to(self.root)))


def keep_talking() -> None:
    """A copy may take longer than the connection stays open in silence."""
    while True:
        time.sleep(10)
        print(flush=True)


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    threading.Thread(target=keep_talking, daemon=True).start()
    Layout(SHARED, asked["members"]).arrange(asked["had_members"])
