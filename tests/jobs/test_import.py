import pandas as pd
import pytest

from metarank_core import InputError
from metarank_core.jobs.history.export import export_tables
from metarank_core.jobs.history.imports import import_results
from metarank_core.metadb.fit import history_of
from metarank_core.metadb.register import register
from metarank_core.metadb.snapshots import current_snapshot
from metarank_core.metadb.store import Store
from metarank_core.settings import load_settings

CLEAN = "dataset,model,accuracy\npets,big,93.1\npets,small,88.25\ncars,big,70.5\n"
EXPECTED = {("pets", "big"): 93.1, ("pets", "small"): 88.25, ("cars", "big"): 70.5}


@pytest.fixture
def imported(store, tmp_path):
    def run(*tables, encoding="utf-8", starter=False, **options):
        paths = [tmp_path / f"table{number}.csv" if text else None for number, text in enumerate(tables)]
        for path, text in zip(paths, tables, strict=True):
            if path:
                path.write_bytes(text.encode(encoding))
        import_results(store, *paths, **options)
        return history_of(store, current_snapshot(store), load_settings(starter=starter))

    return run


def accuracies(history):
    return {(history.datasets["name"][row.dataset], row.model): row.accuracy for row in history.accuracies.itertuples()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "Dataset;Model;Accuracy\r\npets;big;93,1 %\r\npets;small;88,25 %\r\ncars;big;70,5 %\r\n",
        "dataset\tmodel\taccuracy\npets\tbig\t0.931\npets\tsmall\t0.8825\ncars\tbig\t0.705\n",
        "Results of March,,\n\n" + CLEAN + ",,\n",
        CLEAN + "pets,big,93.1\ncars,small,\ncars,tiny,n/a\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_result(imported, text, encoding):
    assert accuracies(imported(text, encoding=encoding)) == EXPECTED


def test_units_are_decided_for_the_whole_table(imported):
    assert accuracies(imported(CLEAN + "cars,failed,0.5\n"))["cars", "failed"] == 0.5


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([CLEAN + "pets,big,91\n"], "lines 2 and 5 give different values for pets and big"),
        ([CLEAN + "birds,big,0.9\nbirds,small,0.8\n"], "line 5.*at most 1"),
        ([CLEAN + "cars,small,140\n"], "line 5.*between 0 and 100"),
        ([CLEAN + "cars,small,good\n"], "line 5.*not a number"),
        ([CLEAN + ",small,50\n"], "line 5 has no dataset"),
        ([CLEAN + "Cars,small,50\n"], "line 5.*one spelling"),
        (["dataset,model,top1\npets,big,93\n"], "no column 'accuracy'"),
        (["dataset,model,accuracy\n"], "no rows"),
        ([CLEAN, "dataset,model,metric,score\nbirds,big,logme,1\n"], "names none of the datasets"),
        ([CLEAN, "dataset,model,metric,score\npets,Big,logme,1\n"], "names none of the models"),
        ([CLEAN, None, "dataset,classes\npets,37\ncars,many\nbirds,20\n"], "line 3.*not a number"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_row(imported, store, tables, message):
    with pytest.raises(InputError, match=message):
        imported(*tables)
    assert store.read("format.json") is None


def test_scores_and_meta_features_come_along_and_stay_distinct_from_ours(imported):
    scores = "dataset,model,metric,score\npets,big,LogME,0.9\npets,small,LogME,-0.2\n"
    datasets = "dataset,Train Size,domain,fine_grained\npets,3680,animals,yes\ncars,,Objects.,no\n"
    history = imported(CLEAN, scores, datasets)
    assert history.scores[["model", "metric", "score"]].values.tolist() == [
        ["big", "logme", 0.9],
        ["small", "logme", -0.2],
    ]
    features = history.meta_features.rename(index=history.datasets["name"])
    assert features.loc["pets"].to_dict() == {
        "domain=animals": 1,
        "domain=objects": 0,
        "fine_grained": 1,
        "train_size": 3680,
    }
    assert {"logme", "imported:logme"} <= set(imported(CLEAN, starter=True).scores["metric"])


def test_a_later_import_corrects_an_earlier_one_and_a_repeat_changes_nothing(imported, store):
    imported(CLEAN)
    imported(CLEAN)
    assert current_snapshot(store).number == 1
    assert accuracies(imported("dataset,model,accuracy\npets,big,95\n")) == EXPECTED | {("pets", "big"): 95}
    assert accuracies(imported(CLEAN)) == EXPECTED


def test_recipes_objectives_and_chosen_rows_are_kept_apart(imported):
    table = "zoo,dataset,model,accuracy,recipe\na,pets,big,90,short\na,pets,big,95,long\nb,pets,big,10,long\n"
    history = imported(table, where={"zoo": "a"})
    assert dict(zip(history.accuracies["recipe"], history.accuracies["accuracy"], strict=True)) == {
        "short": 90,
        "long": 95,
    }
    assert len(imported(CLEAN, objective="macro_f1").accuracies) == 2


def test_results_under_a_registered_name_belong_to_that_dataset(imported, store, shapes):
    key = register(store, shapes, "pets").key
    assert imported(CLEAN).datasets["name"][key] == "pets"


def test_a_dataset_that_is_registered_later_gets_the_results_under_its_name(imported, store, shapes):
    imported(CLEAN)
    key = register(store, shapes, "pets").key
    history = imported("dataset,model,accuracy\npets,big,95\n")
    assert history.datasets.index[history.datasets["name"] == "pets"].tolist() == [key]
    assert accuracies(history) == EXPECTED | {("pets", "big"): 95}


def test_of_scores_at_several_sample_sizes_the_largest_counts(imported):
    scores = "dataset,model,sample,metric,score\npets,big,128.0,logme,0.75\npets,big,64.0,logme,0.5\n"
    assert imported(CLEAN, scores).scores["score"].tolist() == [0.75]


def test_a_model_without_its_tag_is_reported(store, tmp_path):
    (tmp_path / "past.csv").write_text("dataset,model,accuracy\npets,ResNet50,90\npets,resnet18.a1_in1k,85\n")
    (note,) = import_results(store, tmp_path / "past.csv").notes
    assert "ResNet50 do not count towards resnet50.a1_in1k" in note


def exported(store, folder, starter):
    files = export_tables(store, current_snapshot(store), load_settings(starter=starter), folder)
    tables = {file.stem: pd.read_csv(file) for file in files}
    tables = {name: table[sorted(table.columns)] for name, table in tables.items()}
    return {name: table.sort_values(list(table.columns), ignore_index=True) for name, table in tables.items()}


@pytest.mark.slow
def test_an_export_comes_back_whole_and_is_never_doubled(imported, store, tmp_path):
    imported(CLEAN + "=sum,-big,0.5\n=sum,small,40\n", "dataset,model,metric,score\npets,big,logme,0.9\n")
    first, other = exported(store, tmp_path / "first", starter=True), Store(str(tmp_path / "other"))
    files = [tmp_path / "first" / f"{name}.csv" for name in ("accuracies", "scores", "datasets")]
    for number, (target, starter) in enumerate([(other, False), (other, True), (store, True)]):
        import_results(target, *files)
        for name, table in exported(target, tmp_path / str(number), starter).items():
            pd.testing.assert_frame_equal(table, first[name])


def test_an_export_without_scores_comes_back(imported, store, tmp_path):
    imported(CLEAN)
    first, other = exported(store, tmp_path / "first", starter=False), Store(str(tmp_path / "other"))
    import_results(other, *(tmp_path / "first" / f"{name}.csv" for name in ("accuracies", "scores", "datasets")))
    pd.testing.assert_frame_equal(exported(other, tmp_path / "again", False)["accuracies"], first["accuracies"])


def test_an_empty_history_exports_empty_files(store, tmp_path):
    tables = exported(store, tmp_path / "out", starter=False)
    assert [(len(table), "dataset" in table) for table in tables.values()] == [(0, True)] * 4


def test_a_dataset_key_that_is_no_key_is_refused(imported):
    with pytest.raises(InputError, match="no key"):
        imported("dataset,model,accuracy,weight,seconds,objective,dataset_key\npets,big,90,1,,accuracy,../x\n")
