import pytest

from asr_recipe.files import write_text, written_whole


def test_writers_with_one_process_id_do_not_share_a_scratch_file(tmp_path):
    with written_whole(tmp_path / "a") as scratch:
        scratch.write_text("slow")
        write_text(tmp_path / "a", "quick")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a", "slow")]


def test_a_failed_write_leaves_the_old_folder_and_nothing_else(tmp_path):
    write_text(tmp_path / "folder/a", "old")
    with pytest.raises(KeyboardInterrupt), written_whole(tmp_path / "folder") as scratch:
        write_text(scratch / "a", "new")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.glob("*/*")] == ["old"]
