"""Saving to a repository on the hub, under the rules for a folder."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from fxquant.backends.files import ownership
from fxquant.errors import ExportError, FxQuantError, first_line
from fxquant.models import side_files


@contextlib.contextmanager
def refusing(name: str) -> Iterator[None]:
    try:
        yield
    except FxQuantError:
        raise
    except Exception as error:
        raise ExportError(
            f"Cannot push to {name!r} ({first_line(error)}). Check the name, and that the token may write to it."
        ) from error


class Repository:
    """One branch, as it is now. It is created if need be."""

    def __init__(self, name: str, branch: str | None, private: bool | None, token: str | bool | None) -> None:
        from huggingface_hub import HfApi
        from huggingface_hub.errors import RevisionNotFoundError

        self._api, self.branch = HfApi(token=token), branch
        self.name = self._api.create_repo(name, private=private, exist_ok=True).repo_id
        try:
            info = self._api.model_info(self.name, revision=branch)
        except RevisionNotFoundError:
            self._api.create_branch(self.name, branch=branch or "main", exist_ok=True)
            info = self._api.model_info(self.name, revision=branch)
        if private and info.private is False:
            raise ExportError(f"{self.name} exists and is public. Make it private, or choose another name.")
        self._head = info.sha
        self._files = [file.rfilename for file in info.siblings or () if ownership.is_plain(file.rfilename)]

    @contextlib.contextmanager
    def working_copy(self, written: Collection[str]) -> Iterator[Path]:
        """A folder with the files whose content decides what a save may replace, and a stand-in for each other one.

        `written` names the side files that the save has.
        """
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary, "copy")
            folder.mkdir()
            if ownership.DESCRIPTION in self._files:
                self._download(ownership.DESCRIPTION, folder)
            known = {*written, *ownership.COMPANIONS, *ownership.listed(folder / ownership.DESCRIPTION)}
            for name in set(self._files) - {ownership.DESCRIPTION}:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                if name in known or side_files.is_of(name, (*side_files.TOKENIZER, *side_files.PROCESSOR)):
                    self._download(name, folder)
                else:
                    (folder / name).write_bytes(b"on the hub")
            try:
                yield folder
            except ExportError as error:
                raise ExportError(str(error).replace(str(folder), self.name)) from error

    def _download(self, name: str, folder: Path) -> None:
        file = self._api.hf_hub_download(
            self.name, name, revision=self._head, cache_dir=folder.with_name("cache")
        )
        shutil.copyfile(file, folder / name)

    def commit(self, folder: Path, message: str, description: str | None, *, create_pr: bool) -> str:
        """Sends the model that was saved into the working copy. It fails if the branch has moved meanwhile."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        from fxquant.backends.saved.folder import own_files

        return self._api.create_commit(
            self.name,
            [
                *(CommitOperationAdd(name, folder / name) for name in own_files(folder)),
                *(CommitOperationDelete(name) for name in self._files if not (folder / name).exists()),
            ],
            commit_message=message,
            commit_description=description,
            revision=self.branch,
            create_pr=create_pr,
            parent_commit=self._head,
        )
