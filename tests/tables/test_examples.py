import random
import re

import numpy as np
import pandas as pd
import pytest
import torch

import stagebench as sb
from stagebench.records.source_code import TableOptions
from stagebench.tables import examples
from stagebench.tracks.splitting import use_rotation
from stagebench.tracks.streams import Stream
from stagebench.tracks.table import create_table_track
from support import parse_strict_json, run_cli


def read_examples(path, target, task=None, **options):
    return examples.read_examples(path, TableOptions(target=target, task=task, **options))


def generate_rows(row_count=80):
    rng = random.Random(0)
    for i in range(row_count):
        size, color = round(rng.uniform(1, 9), 2), rng.choice(["red", "blue", ""])
        yield f"{i},{'' if i % 9 == 0 else size},{color},{size * 2 + 5 * (color == 'red'):.2f}"


HEADER = "id,size,colour,price"
CLEAN_CSV = "\n".join([HEADER, *generate_rows()]) + "\n"
FORMAT_VARIANTS = {
    "semicolons and decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "title, byte-order mark and blank rows": "\ufeffPrice\n\n" + CLEAN_CSV.replace("\n", "\n\n"),
    "letter case": CLEAN_CSV.upper(),
    "shuffled": "\n".join([HEADER, *reversed([*generate_rows()])]),
    "reordered columns": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN_CSV.split()),
    "explicit missing values": re.sub(",(?=,)", ",NA", CLEAN_CSV),
    "total row": CLEAN_CSV + "Total,400,,900\n",
    "total label in third column": CLEAN_CSV
    + f",,Total,{sum(float(row.split(',')[3]) for row in generate_rows()):.2f}\n",
}


@pytest.mark.parametrize("variant_name", FORMAT_VARIANTS)
def test_digest_is_independent_of_file_format(variant_name, write_file):
    clean_table = read_examples(write_file("clean.csv", CLEAN_CSV), "price")
    assert (
        read_examples(write_file("saved.csv", FORMAT_VARIANTS[variant_name]), "price").digest
        == clean_table.digest
    )


def test_scaling_is_fitted_on_training_rows_only(write_file):
    with Stream(0, "data"):
        splits = create_table_track(read_examples(write_file("t.csv", CLEAN_CSV), "price")).data(
            None
        )
    inputs, targets = splits.task.train
    assert inputs.shape[1] == 5  # size, its missing flag and three colours; id is excluded
    assert max(inputs[:, 0].mean().abs(), targets.mean().abs()) < 1e-6
    assert min(splits.test.inputs[:, 0].mean().abs(), splits.test.targets.mean().abs()) > 1e-3
    assert torch.isfinite(splits.test.inputs).all()


def test_text_and_low_cardinality_integer_targets_are_classes(write_file):
    csv_text = "x,y\n" + "".join(f"{i},{i % 3}\n" for i in range(60))
    assert read_examples(write_file("t.csv", csv_text), "y").columns.classes == 3
    assert read_examples(write_file("t.csv", csv_text), "y", "regression").columns.classes == 0
    assert read_examples(write_file("t.csv", CLEAN_CSV), "colour").columns.classes == 2


@pytest.mark.parametrize(
    ("csv_text", "target", "message"),
    [
        (CLEAN_CSV, "prize", "unknown column 'prize'; did you mean 'price'"),
        ("", "price", "is empty"),
        ("0.5,0\n0.7,1\n" * 20, "1", "add a header row"),
        (HEADER, "price", "0 rows with a target"),
        ("\n".join([HEADER, *generate_rows(5)]), "price", "5 rows with a target; a study needs 30"),
        (CLEAN_CSV + "80,big,red,1\n", "price", "line 82, column 'size': 'big' is not a number"),
        ("x,y\n" + "1,2\n" * 40, "y", "two or more different values"),
    ],
)
def test_invalid_table_raises_descriptive_error(csv_text, target, message, write_file):
    with pytest.raises(sb.BadInput, match=message):
        read_examples(write_file("t.csv", csv_text), target)


@pytest.mark.slow
def test_study_is_reused_until_table_values_change(write_file):
    def run_study(csv_text):
        arguments = (
            "--track",
            write_file("t.csv", csv_text),
            "--target=price",
            "--preset=quick",
            "--json",
        )
        return parse_strict_json(run_cli("run", "weight_ema", *arguments).stdout)

    first_report = run_study(CLEAN_CSV)
    assert "jackknife over test rows" in first_report["verdict"]
    assert (
        "left out: id (it labels rows)" in first_report["bench_report"]["protocol_notes"]["table"]
    )
    assert run_study(FORMAT_VARIANTS["shuffled"])["cost"]["trained"] == 0
    assert sb.Registry().model(first_report["study_id"])(torch.zeros(1, 5)).shape == (1, 1)
    assert run_study(CLEAN_CSV + "80,3,red,11\n")["cost"]["reused"] == 0


FEATURE_COLUMNS = np.random.default_rng(0).normal(size=(6, 200)).round(3)
BINARY_LABELS = np.where(FEATURE_COLUMNS[5] > 0, "a", "b")
DATES = pd.date_range("2023-01-01", periods=200)


@pytest.fixture
def table_factory(write_file):
    def make_table(columns, **options):
        frame = pd.DataFrame(
            {
                "x0": FEATURE_COLUMNS[0],
                "x1": FEATURE_COLUMNS[1],
                "y": FEATURE_COLUMNS[0] + FEATURE_COLUMNS[2],
            }
            | columns
        )
        return read_examples(write_file("t.csv", frame.to_csv(index=False)), "y", **options)

    return make_table


def iterate_rotations(table):
    for rotation in range(4):
        with use_rotation(rotation), Stream(0, "data"):
            yield create_table_track(table).data(None)


def test_comma_in_text_column_does_not_affect_number_parsing(table_factory):
    clean_table = table_factory({"y": FEATURE_COLUMNS[0] + 5, "note": "ok"}, drop=("x1",))
    assert (
        table_factory(
            {"y": FEATURE_COLUMNS[0] + 5, "note": ["1,5"] + ["ok"] * 199}, drop=("x1",)
        ).digest
        == clean_table.digest
    )


@pytest.mark.parametrize("grouping", ["equal rows", "patient"])
def test_grouped_rows_stay_in_one_split(grouping, table_factory):
    group_ids = np.sort(np.random.default_rng(0).integers(50, size=200))
    columns = {
        "x0": FEATURE_COLUMNS[0][group_ids],
        "x1": FEATURE_COLUMNS[1][group_ids],
        "y": BINARY_LABELS[group_ids],
    }
    if grouping == "patient":
        columns |= {"x1": FEATURE_COLUMNS[1], "patient": [f"P{group_id}" for group_id in group_ids]}
    table = table_factory(columns, keep=("x0",), group="patient" if grouping == "patient" else None)
    train_sizes = set()
    for splits in iterate_rotations(table):
        split_values = [
            set(split.inputs[:, 0].tolist())
            for split in (splits.task.train, splits.validation, splits.test)
        ]
        assert sum(map(len, split_values)) == len(set().union(*split_values))
        assert len(splits.test_units.unique()) == len(split_values[2])
        assert splits.task.train.inputs.shape[1] == 2
        train_sizes.add(splits.task.train.size)
    assert len(train_sizes) == 1


def test_time_split_is_chronological(table_factory):
    row_indices = np.random.default_rng(0).permutation(200)
    table = table_factory(
        {"day": DATES[row_indices // 2], "y": row_indices // 2 + 30 * FEATURE_COLUMNS[2]},
        time="day",
        keep=("day",),
    )
    for splits in iterate_rotations(table):
        train_times, validation_times, test_times = (
            split.inputs[:, 0] for split in (splits.task.train, splits.validation, splits.test)
        )
        assert (
            train_times.max() < validation_times.min() < validation_times.max() < test_times.min()
        )
        assert (len(train_times), len(test_times)) == (120, 40)


@pytest.mark.parametrize(
    ("columns", "column_name"),
    [
        ({"y": FEATURE_COLUMNS[2], "y_copy": FEATURE_COLUMNS[2]}, "y_copy"),
        ({"y": FEATURE_COLUMNS[2], "log_y": np.exp(FEATURE_COLUMNS[2])}, "log_y"),
        (
            {
                "y": FEATURE_COLUMNS[2],
                "y_with_nans": np.where(FEATURE_COLUMNS[3] > 1.5, np.nan, FEATURE_COLUMNS[2]),
            },
            "y_with_nans",
        ),
        ({"y": np.sort(BINARY_LABELS), "PassengerId": range(200)}, "PassengerId"),
        (
            {
                "y": BINARY_LABELS[np.arange(200) // 5],
                "patient": [f"P{i // 5}" for i in range(200)],
            },
            "patient",
        ),
    ],
)
def test_column_with_target_leakage_is_rejected(columns, column_name, table_factory):
    with pytest.raises(
        sb.BadInput, match=f"'{column_name}' leaks the target.*--group {column_name}"
    ):
        table_factory(columns)
    assert column_name in table_factory(columns, keep=(column_name,)).notes[0]
    assert f"left out: {column_name} (--drop)" in table_factory(columns, drop=(column_name,)).notes


@pytest.mark.parametrize(
    "date_format", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y"]
)
def test_dates_are_converted_to_numbers(date_format, table_factory):
    table = table_factory({"date": DATES.strftime(date_format)})
    assert table.digest == table_factory({"date": DATES.astype("datetime64[s]").astype(int)}).digest
    assert "changed: date (dates, as numbers)" in table.notes


def test_accounting_format_is_parsed(table_factory):
    amounts = (1e7 * FEATURE_COLUMNS[3]).round()
    formatted_amounts = [
        f"({-amount:,.0f})" if amount < 0 else f"€ {amount:,.0f}" for amount in amounts
    ]
    space_separated_amounts = [
        formatted_amount.replace(",", " ") for formatted_amount in formatted_amounts
    ]
    assert (
        table_factory({"w": space_separated_amounts}).digest == table_factory({"w": amounts}).digest
    )


def test_unit_suffix_is_stripped(table_factory):
    assert (
        table_factory({"w": [f"{weight} kg" for weight in FEATURE_COLUMNS[3]]}).digest
        == table_factory({"w": FEATURE_COLUMNS[3]}).digest
    )


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"ticket": [*range(195), *["PC 17"] * 5]}, "'PC 17' is not a number.*--drop"),
        ({"date": [f"0{1 + i % 9}/0{1 + i % 7}/2024" for i in range(200)]}, "may be the month"),
        ({"y": ["NA", "EU", "AS", "EU"] * 50}, "'NA' may be a class or a missing value.*--keep y"),
        ({"x0": [0, 1] * 100, "x1": [0, 0, 1, 1] * 50}, "4 different rows of inputs"),
    ],
)
def test_ambiguous_table_is_rejected(columns, message, table_factory):
    with pytest.raises(sb.BadInput, match=message):
        table_factory(columns)


def test_na_is_a_class_with_keep_option(table_factory):
    assert table_factory({"y": ["NA", "EU", "AS", "EU"] * 50}, keep=("y",)).columns.classes == 3


def test_imbalanced_classes_use_cross_entropy_metric(table_factory):
    assert (
        create_table_track(table_factory({"y": (FEATURE_COLUMNS[2] > 2).astype(int)}))
        .metrics[0]
        .name
        == "cross_entropy"
    )
    assert create_table_track(table_factory({"y": BINARY_LABELS})).metrics[0].name == "accuracy"


def test_dry_run_prints_table_notes(write_file):
    arguments = (
        "--track",
        write_file("t.csv", CLEAN_CSV + "80,1,red,\n"),
        "--target=price",
        "--drop=colour",
    )
    output = run_cli("run", "placebo", *arguments, "--dry-run").stdout
    assert "used: 80 rows, to predict price (a quantity) from size" in output
    assert "changed: size (9 gaps" in output
    assert "left out line 82: no target" in output
