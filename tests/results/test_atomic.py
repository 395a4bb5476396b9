import errno
import os

import pytest

from interp.errors import InterpError
from interp.results import atomic_write


def test_the_file_appears_only_at_the_end_with_ordinary_permissions(tmp_path):
    path = tmp_path / "new" / "folder" / "figure.png"
    with atomic_write(path) as temporary:
        temporary.write_text("whole")
        assert not path.exists()
        assert (temporary.parent, temporary.suffix) == (path.parent, ".png")
    (tmp_path / "plain").touch()
    assert path.read_text() == "whole"
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), InterpError)],
)
def test_a_failure_keeps_the_old_file_and_leaves_nothing(tmp_path, failure, raised):
    path = tmp_path / "result.nc"
    path.write_text("old")
    with pytest.raises(raised), atomic_write(path, overwrite=True) as temporary:
        temporary.write_text("half")
        raise failure
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_is_replaced_only_when_asked(tmp_path):
    path = tmp_path / "result.nc"
    with pytest.raises(InterpError, match="overwrite=True"), atomic_write(path):
        path.write_text("finished first")
    with pytest.raises(InterpError, match="already exists"), atomic_write(path):
        pytest.fail("the work should not start")
    with atomic_write(path, overwrite=True) as temporary:
        temporary.write_text("new")
    assert path.read_text() == "new"


def test_impossible_paths_are_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InterpError, match="is a folder"), atomic_write(tmp_path, overwrite=True):
        pass
    with pytest.raises(InterpError, match="Cannot write"), atomic_write(tmp_path / "file" / "result.nc"):
        pass
