"""Replicate five reported verdicts, run the control ideas, and print docs/results.md.

python analysis/reported_ideas.py > docs/results.md
"""

from collections.abc import Callable
from typing import Any

import stagebench as sb
from stagebench.records import formatting
from stagebench.records.report import Report

# Per idea: its full form, then the reported verdict with the geometric mean change and exact 95%
# interval computed from the reported scores.
REPORTED_IDEAS = {
    "bellman_variance": ("bellman_rollouts", "inconclusive +9.65% (-46.6% to +110%)"),
    "positive_relu": ("observable_relu", "inconclusive +1.36% (-12.4% to +18.3%)"),
    "realnvp": ("realnvp_density", "harms +130% (+20.3% to +314%)"),
    "koopman_hjb": ("koopman_control", "harms +1.37% (+0.62% to +2.28%)"),
    "residual_shield": ("action_shield", "harms +13,604% (+9,598% to +19,251%)"),
}
CONTROL_IDEAS = [
    ("delta_prediction", "dynamics", "helps"),
    ("weight_ema", "dynamics", "helps"),
    ("fourier_features", "co2", "helps"),
    ("conv_net", "mnist1d", "helps"),
    ("conv_net", "mnist1d_shuffled", "harms"),
    ("label_noise", "digits", "harms"),
    ("placebo", "dynamics", "no effect"),
    ("scaled_rate", "dynamics", "no effect"),
]
TRANSFORMER_IDEAS = ("rope", "qk_norm", "swiglu", "muon")
LADDERS = ({"epochs": [5, 20, 60]}, {"n_train": [200, 800, 2400]})
PAGE_TEMPLATE = """\
# Results

`python analysis/reported_ideas.py > docs/results.md` writes this page.

**The formulas are reconstructions.** The five reports give no equations, so our versions may
differ from what they ran, and our simulator's errors are not on their scale. A disagreement
below is between two implementations. It does not refute a report.

## Five reported ideas

A cell is the verdict, the change in test MSE unless it names another metric, and the interval:
95% at a single look, and from 99.2% up at the default protocol's looks. Those had
`--time-limit 15m`, and how far an undecided one gets in that time depends on the machine. The
reported column has each report's own verdict, with the interval that its scores give under our
test.

| Idea | Reported | Reference preset | Default protocol | Full form |
|---|---|---|---|---|
{verdicts}

## `realnvp`, further

With the default time limit, which a ladder's studies share.

| Setting | Measured |
|---|---|
{further}

{sentences}

## Transformer ideas

On `text`, with the default time limit. The change is in nats.

| Idea | Measured | Parameters and FLOPs |
|---|---|---|
{transformers}

## The reported ideas' mechanisms

Under the default protocol. Math checks that pass are left out.

| Idea | Mechanism | Claims |
|---|---|---|
{mechanisms}

## Other metrics of the full forms

| Idea | Change against its baseline (95% CI) |
|---|---|
{secondary}

## Controls

With `--max-seeds 128`.

| Control | Track | Expected | Measured |
|---|---|---|---|
{controls}
"""


def format_outcome(study: sb.Study | Report) -> str:
    report = study if isinstance(study, Report) else study.record
    comparison = report.comparison
    metric_name = report.notes.metric.name
    metric_suffix = "" if metric_name == "mse" else f" {metric_name}"
    interval_text = formatting.format_interval(comparison)
    change_text = f"{formatting.format_effect(comparison)}{metric_suffix} ({interval_text})"
    return f"{comparison.practical_verdict} {change_text}, {comparison.n_pairs} pairs"


def format_claims(study: sb.Study) -> str:
    return "; ".join(
        f"`{claim.claim}` {formatting.format_claim_status(claim).replace('fails', '**fails**')} "
        f"({formatting.format_number(claim.value)})"
        for claim in study.record.bench_report.mechanism_signature.claims
        if claim.kind == "evidence" or not claim.holds
    )


def format_secondary_metrics(study: sb.Study) -> str:
    comparisons = study.record.bench_report.secondary.items()
    return "; ".join(
        f"{metric_name} {formatting.format_effect(comparison)} "
        f"({formatting.format_interval(comparison)})"
        for metric_name, comparison in comparisons
    )


def render_page(run_study: Callable[..., Any] = sb.run) -> str:
    def format_table(rows: list[list[str]]) -> str:
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    idea_names = [
        idea_name
        for idea, (full_form, _) in REPORTED_IDEAS.items()
        for idea_name in (idea, full_form)
    ]
    default_studies = {
        idea_name: run_study(idea_name, time_limit="15m") for idea_name in idea_names
    }
    verdict_rows = [
        [
            f"`{idea}`",
            reported_outcome,
            format_outcome(run_study(idea, preset="reference")),
            format_outcome(default_studies[idea]),
            f"`{full_form}`: {format_outcome(default_studies[full_form])}",
        ]
        for idea, (full_form, reported_outcome) in REPORTED_IDEAS.items()
    ]
    realnvp_rows = [
        ["`lr_decay` itself", format_outcome(run_study("lr_decay"))],
        ["`--on lr_decay`", format_outcome(run_study("realnvp", on="lr_decay"))],
    ]
    ladders = [run_study("realnvp", across=ladder_values).record for ladder_values in LADDERS]
    for ladder in ladders:
        for label, report in zip(ladder.labels, ladder.studies, strict=True):
            realnvp_rows.append([f"{ladder.varies} {label}", format_outcome(report)])
    transformer_rows = [
        [
            f"`{idea_name}`",
            format_outcome(study),
            formatting.describe_unequal_cost(study.record.bench_report) or "alike",
        ]
        for idea_name in TRANSFORMER_IDEAS
        for study in [run_study(idea_name)]
    ]
    control_rows = [
        [
            f"`{idea}`",
            track,
            expected_verdict,
            format_outcome(run_study(idea, track=track, max_seeds=128)),
        ]
        for idea, track, expected_verdict in CONTROL_IDEAS
    ]
    return PAGE_TEMPLATE.format(
        verdicts=format_table(verdict_rows),
        further=format_table(realnvp_rows),
        sentences="\n\n".join(
            f"`--across {ladder.varies}={','.join(ladder.labels)}`:\n\n> {ladder.verdict}"
            for ladder in ladders
        ),
        transformers=format_table(transformer_rows),
        mechanisms=format_table(
            [
                [f"`{idea_name}`", formatting.format_mechanism(study.record), format_claims(study)]
                for idea_name, study in default_studies.items()
            ]
        ),
        secondary=format_table(
            [
                [f"`{idea_name}`", format_secondary_metrics(study)]
                for idea_name, study in default_studies.items()
                if format_secondary_metrics(study)
            ]
        ),
        controls=format_table(control_rows),
    )


if __name__ == "__main__":
    print(render_page(), end="")
