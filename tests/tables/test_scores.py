import gzip
import json
import re
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import stagebench as sb
from stagebench.tables.layout import Layout
from stagebench.tables.scores import read_scores
from support import parse_strict_json, run_cli, run_cli_in_process

BASELINE_SCORES = [0.512, 1.25, 0.75, 0.875, 1.5, 0.625, 1.125, 0.955]
IDEA_SCORES = [0.41, 1.0, 0.755, 0.5, 1.375, 0.25, 1.0, 0.9]
CSV_ROWS = [
    f"{seed},{baseline_score},{idea_score}"
    for seed, (baseline_score, idea_score) in enumerate(
        zip(BASELINE_SCORES, IDEA_SCORES, strict=True)
    )
]
CLEAN_CSV = "\n".join(["seed,old,new", *CSV_ROWS]) + "\n"
LONG_CSV = "Run ID,params.seed,params.model,lr,metrics.loss\n" + "".join(
    f"r{arm}{seed}{lr},{seed},{arm},{lr},{scores[seed] * lr}\n"
    for arm, scores, seed_order in (
        ("old", BASELINE_SCORES, range(8)),
        ("new", IDEA_SCORES, range(7, -1, -1)),
    )
    for seed in seed_order
    for lr in (1, 2)
)
EXPECTED_COMPARISON = sb.compare(BASELINE_SCORES, IDEA_SCORES, better="lower").model_dump(
    mode="json"
)
SCORE_RECORDS = [
    {"seed": seed, "old": baseline_score, "new": idea_score}
    for seed, (baseline_score, idea_score) in enumerate(
        zip(BASELINE_SCORES, IDEA_SCORES, strict=True)
    )
]
UNSEEDED_CSV = "\n".join(line.partition(",")[2] for line in CLEAN_CSV.splitlines()) + "\n"


def run_compare(path, *extra_arguments):
    arguments = [
        "--baseline",
        "old",
        "--idea",
        "new",
        "--better",
        "lower",
        "--json",
        *extra_arguments,
    ]
    return parse_strict_json(run_cli_in_process("compare", path, *arguments))


FORMAT_VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons and decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "quoted decimal commas": "\n".join(
        '"' + row.replace(",", '","').replace(".", ",") + '"' for row in CLEAN_CSV.split()
    ),
    "byte-order mark and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "title": "Results; old and new, May\n\n" + CLEAN_CSV,
    "padded title": "Results,,\n,,\n" + CLEAN_CSV,
    "blank rows": CLEAN_CSV.replace("\n", "\n\n,,\n"),
    "letter case and spaces": CLEAN_CSV.upper().replace(",", " , "),
    "shuffled": "\n".join(["seed,old,new", *CSV_ROWS[3:], *CSV_ROWS[2::-1]]),
    "summary rows": CLEAN_CSV + "\nMean,0.949,0.774\nStd. dev.,0.3,0.4\nSource: our runs\n",
    "concatenated files": CLEAN_CSV.replace("4,1.5", "seed,old,new\n4,1.5"),
    "no seed column": UNSEEDED_CSV,
    "named runs and their mean": re.sub(r"(?m)^\d", r"run \g<0>", CLEAN_CSV) + "Mean,0.949,0.774\n",
    "json records": json.dumps(SCORE_RECORDS),
    "json lines": "\n".join(map(json.dumps, SCORE_RECORDS)),
    "json columns": json.dumps({"old": BASELINE_SCORES, "new": IDEA_SCORES}),
    "json by seed": json.dumps(
        {"old": dict(enumerate(BASELINE_SCORES)), "new": dict(list(enumerate(IDEA_SCORES))[::-1])}
    ),
}


@pytest.mark.parametrize("variant_name", FORMAT_VARIANTS)
def test_comparison_is_independent_of_file_format(variant_name, write_file):
    assert (
        run_compare(write_file("scores.txt", FORMAT_VARIANTS[variant_name])) == EXPECTED_COMPARISON
    )


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_encoding_and_compression_are_detected(encoding, is_compressed):
    content = CLEAN_CSV.replace("new", "café").encode(encoding)
    path = Path("scores.csv.gz" if is_compressed else "scores.csv")
    path.write_bytes(gzip.compress(content) if is_compressed else content)
    assert run_compare(path, "--idea=café") == EXPECTED_COMPARISON


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table", "parquet"])
def test_pandas_export_formats_are_parsed(orient):
    frame, path = (
        pd.DataFrame(SCORE_RECORDS[::-1]),
        f"scores.{'parquet' if orient == 'parquet' else 'json'}",
    )
    frame.set_index("seed").to_parquet(path) if orient == "parquet" else frame.to_json(
        path, orient=orient
    )
    assert run_compare(path) == EXPECTED_COMPARISON


def test_per_arm_files_are_paired_by_seed(write_file):
    for arm_name, scores, seed_order in (
        ("old", BASELINE_SCORES, range(8)),
        ("new", IDEA_SCORES, range(7, -1, -1)),
    ):
        write_file(
            f"{arm_name}.csv",
            "seed,loss\n" + "".join(f"{seed},{scores[seed]}\n" for seed in seed_order),
        )
    assert run_compare("old.csv", "new.csv") == EXPECTED_COMPARISON
    unseeded_paths = [
        write_file(f"{arm_name}.txt", "\n".join(map(str, scores)))
        for arm_name, scores in (("old", BASELINE_SCORES), ("new", IDEA_SCORES))
    ]
    with pytest.raises(sb.BadInput, match="no seed column pairs the arms"):
        run_compare(*unseeded_paths)
    assert run_compare(*unseeded_paths, "--unpaired")["n_idea"] == 8


def test_compare_prints_score_counts_and_excluded_rows(write_file):
    csv_text = "Our runs\n" + LONG_CSV + "x,0,third,1,1\nx,mean,old,1,0.949\n"
    arguments = "--arm=model", "--value=loss", "--baseline=old", "--idea=new", "--where=lr=1"
    output_lines = run_cli_in_process(
        "compare", write_file("runs.csv", csv_text), *arguments, "--better=lower"
    ).splitlines()
    assert output_lines[:7] == [
        "old: 8 scores, mean 0.949",
        "new: 8 scores, mean 0.77375",
        "paired by params.seed",
        "left out line 1: above the header",
        f"left out lines {', '.join(map(str, range(4, 35, 2)))}: not lr=1",
        "left out line 35: of neither arm ('third')",
        "left out line 36: a summary (mean)",
    ]


LABEL_STRATEGY = st.from_regex(
    r"(SE|Mean|max|total|std|n|ResNet|N/A)[-_ ][A-Za-z0-9]{1,4}", fullmatch=True
)
SCORE_STRATEGY = st.sampled_from([0.8, 0.81, 0.82, 1.201, 12.125, 1000, 0]) | st.floats(-1e9, 1e9)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(LABEL_STRATEGY, SCORE_STRATEGY, SCORE_STRATEGY),
        min_size=2,
        max_size=9,
        unique_by=lambda row: row[0].lower(),
    ),
    st.sampled_from(",\t"),
    st.sampled_from(["wide", "long", "unpaired"]),
    st.randoms(use_true_random=False),
)
def test_clean_table_scores_are_preserved(rows, separator, table_format, rng):
    frame, layout_options = pd.DataFrame(rows, columns=["name", "a", "b"]), {"pair": "name"}
    if table_format != "wide":
        frame = frame.melt("name", var_name="arm", value_name="score")
        layout_options |= {"arm": "arm", "value": "score"}
    if table_format == "unpaired":
        frame, layout_options = (
            frame.drop(columns="name"),
            layout_options | {"pair": None, "paired": False},
        )
    frame.sample(frac=1, random_state=rng.randrange(99)).to_csv("t.csv", sep=separator, index=False)
    score_table = read_scores([Path("t.csv")], Layout(baseline="a", idea="b", **layout_options))
    arm_scores = [list(score_table.arms[arm][""].values()) for arm in "ab"]
    assert [sorted(arm) for arm in arm_scores] == [sorted(row[i] for row in rows) for i in (1, 2)]
    assert table_format == "unpaired" or sorted(zip(*arm_scores, strict=True)) == sorted(
        row[1:] for row in rows
    )
    assert score_table.exclusions == []


def test_workbook_sheet_and_header_are_detected():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in (
        ["Our runs"],
        [],
        ["Seed", "Old", "New"],
        *(list(record.values()) for record in SCORE_RECORDS),
    ):
        sheet.append(row)
    workbook.save("scores.xlsx")
    assert run_compare("scores.xlsx") == EXPECTED_COMPARISON


def test_long_table_is_paired_by_seed_not_by_row(write_file):
    arguments = write_file("runs.csv", LONG_CSV), "--arm", "model", "--value", "loss"
    assert run_compare(*arguments, "--where", "lr=1.0") == EXPECTED_COMPARISON
    with pytest.raises(sb.BadInput, match=r"differ in lr: they are configs.*--where lr="):
        run_compare(*arguments)


def test_arm_named_mean_is_not_a_summary(write_file):
    csv_text = "arm,seed,v\n" + "".join(
        f"max,{seed},{BASELINE_SCORES[seed]}\nmean,{seed},{IDEA_SCORES[seed]}\n"
        for seed in range(8)
    )
    arguments = ["--arm=arm", "--value=v", "--baseline=max", "--idea=mean"]
    assert run_compare(write_file("pooling.csv", csv_text), *arguments) == EXPECTED_COMPARISON


def test_unpaired_columns_may_differ_in_length(write_file):
    comparison = run_compare(write_file("scores.csv", UNSEEDED_CSV + "0.7,\n"), "--unpaired")
    assert comparison == sb.compare(
        [*BASELINE_SCORES, 0.7], IDEA_SCORES, better="lower", paired=False
    ).model_dump(mode="json")


@pytest.mark.parametrize("score_text", ["nan", "NaN", "inf", "-Infinity"])
def test_non_finite_score_counts_as_diverged(score_text, write_file):
    comparison = run_compare(write_file("scores.csv", CLEAN_CSV.replace("0.41", score_text)))
    assert (comparison["diverged_idea"], comparison["n_pairs"]) == (1, 8)


@pytest.mark.parametrize(
    ("csv_text", "extra_arguments", "message"),
    [
        (CLEAN_CSV.replace("0.755", ""), "", r"line 4, column 'new': the cell is empty"),
        (CLEAN_CSV.replace("0.755", "n/a"), "", "'n/a' is not a number"),
        (CLEAN_CSV + "3,1,2\n", "", "line 10: seed 3 of old is repeated"),
        (CLEAN_CSV + ",5,2\n", "", "line 10, column 'seed': '' is not a seed"),
        (CLEAN_CSV.replace("seed", "lr"), "", "rows differ in lr: they are configs, not seeds"),
        (CLEAN_CSV.replace("new", "newer"), "", "unknown column 'new'; did you mean 'newer'"),
        (
            CLEAN_CSV.replace("0.755", "0,755"),
            "",
            "line 4, column 'column 4': '755' is in a column with no header",
        ),
        (UNSEEDED_CSV + "0.949,0.774\n", "", "line 10 is the mean or the sum of the rows above"),
        (CLEAN_CSV + "Streuung,0.3,0.4\n", "", "'Streuung' is not a seed"),
        ("pool,old,new\nmax,1,2\ntop,2,3\nall,4,4", "--pair=pool", "'max' may be a summary"),
        ('old,new\n"1,234","2,345"\n"3,100","1,200"', "", "could mark decimals or thousands"),
        (
            "a,seed,v\nold,1,1\nold,2,2\nnew,1,1\nnew,3,2",
            "--arm=a --value=v",
            "baseline has seed 2",
        ),
        ("a,v\nold,1\nold,2\nnew,1\nnew,2", "--arm=a --value=v", "no seed column"),
        ("\n\n", "", "is empty"),
        ("[{" * 5, "", "not valid JSON"),
    ],
)
def test_invalid_score_file_raises_descriptive_error(
    csv_text, extra_arguments, message, write_file
):
    with pytest.raises(sb.BadInput, match=message):
        run_compare(write_file("scores.csv", csv_text), *extra_arguments.split())


def test_compare_requires_better_option_and_imports_neither_torch_nor_mlflow(write_file):
    arguments = "compare", write_file("scores.csv", CLEAN_CSV), "--baseline=old", "--idea=new"
    assert "--better" in run_cli(*arguments, code=2).stderr
    process = run_cli(*arguments, "--better=lower", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "a significant improvement" in process.stdout
    assert "numpy" in process.stderr
    assert not any(module_name in process.stderr for module_name in ("torch.nn", "mlflow"))
