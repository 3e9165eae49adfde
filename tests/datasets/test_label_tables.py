import pytest

from metarank_core.errors import InputError
from tests.datasets.builders import counts, folders, jpeg, named

PICTURES = named("images/001.jpg", "images/002.jpg", "images/003.jpg")


def labels(dataset):
    return [picture.label for picture in dataset.splits["train"]]


@pytest.mark.parametrize(
    "table",
    [
        "file,label\n001.jpg,7\n002.jpg,8\n003.jpg,7\n",
        "\ufeffFilename;Width;ClassId\r\n001.jpg;30;7\r\n002.jpg;31;8\r\n003.jpg;32;7\r\n",
        "breed\tphoto\n7\timages\\001.jpg\n8\tC:\\old\\images\\002.JPG\n7\t./images/003.jpg\n",
        "001.jpg,7\n002.jpg,8\n003.jpg,7\n",
        "id,target\n1,7.0\n2,8\n3,7\n",
        ",photo,breed\n1,003.jpg,7\n2,001.jpg,7\n3,002.jpg,8\n",
        "Labels\n\nphoto,breed\n001.jpg,7\n002.jpg,8\n003.jpg,7\n",
    ],
)
def test_a_flat_folder_with_a_table(opened, table):
    assert labels(opened({**PICTURES, "labels.csv": table.encode()})) == ["7", "8", "7"]


def test_ambiguous_columns_need_an_option(opened):
    files = {**PICTURES, "labels.csv": b"file,breed,Coat Colour\n001.jpg,a,x\n002.jpg,b,x\n003.jpg,a,y\n"}
    with pytest.raises(InputError, match=r"'breed', 'coat_colour'.*--label-column"):
        opened(files)
    assert labels(opened(files, label_column="Coat Colour")) == ["x", "x", "y"]
    with pytest.raises(InputError, match="no column 'age'"):
        opened(files, label_column="age")


def test_a_given_table_overrides_the_folders(opened, tmp_path):
    (table := tmp_path / "mine.csv").write_text("path,label\na/0.jpg,<script>\nb/0.jpg,../x\nb/1.jpg,=1+1\n")
    assert labels(opened(folders({"a": 1, "b": 2}), labels=table)) == ["<script>", "../x", "=1+1"]


def test_a_table_cannot_lead_outside(opened, tmp_path):
    (tmp_path / "secret.jpg").write_bytes(jpeg(9))
    table = b"file,label\n001.jpg,a\n002.jpg,b\n003.jpg,\n../secret.jpg,c\n"
    dataset = opened({**PICTURES, "labels.csv": table})
    assert labels(dataset) == ["a", "b"]
    assert [each.path for each in dataset.skipped] == ["../secret.jpg", "images/003.jpg"]


def test_splits_come_from_a_column_a_folder_or_the_tables_name(opened):
    expected = {"train": {"a": 1, "b": 1}, "test": {"a": 1}}
    train = b"file,label\n001.jpg,a\n002.jpg,b\n"
    column = b"file,label,split\n001.jpg,a,train\n002.jpg,b,Training\n003.jpg,a,test\n"
    assert counts(opened({**PICTURES, "all.csv": column})) == expected
    assert counts(opened({**PICTURES, "train.csv": train, "test.csv": b"file,label\n003.jpg,a\n"})) == expected
    files = named("train/001.jpg", "train/002.jpg", "test/001.jpg")
    assert counts(opened({**files, "train.csv": train, "test/meta.csv": b"file,label\n001.jpg,a\n"})) == expected


def test_a_competitions_unlabelled_test_pictures_are_left_out(opened):
    tables = {
        "train.csv": b"id,label\nx,a\ny,b\n",
        "test.csv": b"id\nz\n",
        "sample_submission.csv": b"id,label\nz,a\n",
    }
    dataset = opened({**named("train_images/x.jpg", "train_images/y.jpg", "test_images/z.jpg"), **tables})
    assert counts(dataset) == {"train": {"a": 1, "b": 1}}
    assert "test_images/z.jpg" in dataset.warnings[0]


def test_numbered_batches_are_not_classes_where_a_table_has_labels(opened):
    files = named("images_part_1/x.jpg", "images_part_2/y.jpg")
    assert opened({**files, "meta.csv": b"id,label\nx,a\ny,b\n"}).classes == ("a", "b")


@pytest.mark.parametrize(
    ("table", "warning"),
    [
        ("file,label\n001.jpg,cat\n002.jpg,Cat.\n003.jpg,dog\n", "look the same"),
        ("file,width\n001.jpg,30\n002.jpg,31\n003.jpg,32\n", "column 'width'"),
    ],
)
def test_doubtful_labels_are_reported(opened, table, warning):
    assert warning in opened({**PICTURES, "labels.csv": table.encode()}).warnings[0]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("file,label\n001.jpg,a\n001.jpg,b\n", "line 2.*line 3"),
        ("file,label\n001.jpg,\n002.jpg,\n", "No picture has a label"),
        ("file,label\nx.jpg,a\ny.jpg,b\n", "names any of the pictures"),
        ("file,label,split\n001.jpg,a,train\n002.jpg,b,tset\n", "line 3: 'tset'"),
    ],
)
def test_faulty_tables_are_refused(opened, table, cause):
    with pytest.raises(InputError, match=cause):
        opened({**PICTURES, "labels.csv": table.encode()}, labels="labels.csv")
