"""Names a distribution by its source: a folder of this checkout, or of a commit in git.

A requirement that is written so still holds when it is frozen, locked, or kept in an installer's
cache. The path of a wheel would not, and a bare name would be looked up in an index.
"""

from __future__ import annotations

import functools
import os
import re
import subprocess
from urllib.parse import urlsplit

from apex_build import installer
from apex_build.package import ROOT, Package


def url(package: Package) -> str:
    folder, commit = package.folder.resolve(), _commit_url()
    if commit is None:
        return folder.as_uri()
    if package.is_meta:
        return commit
    return f"{commit}#subdirectory={folder.relative_to(ROOT.folder).as_posix()}"


def notes() -> list[str]:
    if installer.is_pips_copy(ROOT.folder) and _commit_url() is None:
        return [
            "pip built from a temporary copy, so `pip freeze` names folders that are gone. To "
            "avoid that, install a folder, or a git URL with no password or token in it."
        ]
    return []


def without_credentials(remote: str) -> str:
    """A git remote as a URL that every pip takes. The user name of ssh is no secret, and stays."""
    parts = urlsplit(re.sub(r"^([^/:]+):(?!//)/?", r"ssh://\1/", remote))
    login, _, host = parts.netloc.rpartition("@")
    if login and parts.scheme == "ssh":
        host = f"{login.partition(':')[0]}@{host}"
    # pip 23 refuses a URL without a host.
    return f"{parts.scheme or 'file'}://{host or 'localhost'}{parts.path}"


@functools.lru_cache(maxsize=None)
def _commit_url() -> str | None:
    """Where an installer cloned this from. None for a checkout of the user's, or an archive."""
    by_uv = installer.is_uvs_clone(ROOT.folder)
    if not ((by_uv or installer.is_pips_copy(ROOT.folder)) and (ROOT.folder / ".git").exists()):
        return None
    remote, commit = _git("config", "remote.origin.url"), _git("rev-parse", "HEAD")
    if remote and by_uv:
        # uv clones from a mirror in its cache, whose last fetch tells the real remote.
        fetched = _git("-C", remote, "rev-parse", "--git-path", "FETCH_HEAD") or ""
        remote = _last_remote(os.path.join(remote, fetched))
    if not (remote and commit):
        return None
    public = without_credentials(remote)
    # The installer will clone `public`, which may lack a login that the remote insists on.
    may_lack_login = by_uv or remote.count("@") > public.count("@")
    if may_lack_login and _git("ls-remote", public, "HEAD") is None:
        return None
    return f"git+{public}@{commit}"


def _last_remote(fetch_head: str) -> str | None:
    try:
        with open(fetch_head, encoding="utf-8") as file:
            return re.findall(r"\w+://.+", file.read())[0]
    except (OSError, IndexError):
        return None


def _git(*args: str) -> str | None:
    """What git prints, or None if it fails. Without a terminal, it cannot ask for a password."""
    try:
        return subprocess.run(
            ["git", *args],
            cwd=ROOT.folder,
            env={**os.environ, "GIT_TERMINAL_PROMPT": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            start_new_session=True,
            timeout=60,
            check=True,
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
