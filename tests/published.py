"""Scores from five reports of an external benchmark script, and report text in its four layouts."""

import json
import statistics

# Per-seed test MSE in millionths: the baseline's, then the idea's.
PUBLISHED_SCORES = {
    "bellman_variance": (
        [2182.354, 8899.358, 1782.667, 7912.442, 3060.319, 1207.284, 3668.504, 5000.6],
        [3115.318, 2631.389, 6552.07, 2861.071, 5238.593, 2022.449, 4396.333, 5421.794],
    ),
    "positive_relu": (
        [174.26998, 67.33651, 77.07866, 102.24174, 87.55999, 100.97783, 73.15044, 130.63927],
        [157.59929, 85.82099, 76.09692, 105.09935, 77.66246, 125.42386, 56.17035, 147.09124],
    ),
    "realnvp": (
        [173.0562, 189.9728, 135.685, 240.3093, 267.251, 188.882, 314.3867, 137.3679],
        [518.408, 340.5433, 662.8835, 879.3855, 376.777, 130.1325, 559.3107, 642.45],
    ),
    "koopman_hjb": (
        [231.5083, 292.4909, 305.1548, 679.6021, 416.3996, 130.4824, 212.9691, 284.9152],
        [239.2453, 292.7184, 306.5642, 688.9367, 420.3167, 132.7297, 215.8055, 289.9922],
    ),
    "residual_shield": (
        [473.8226, 557.8889, 414.1807, 925.3079, 453.6386, 268.37, 677.7027, 613.4553],
        [63548.59, 79973.69, 82131.01, 66800.76, 73021.23, 68409.87, 63848.7, 71706.7],
    ),
}
LEARNING_RATES = [0.001, 0.003, 0.01]


def build_report_text(idea_name):
    """Return the text of the report for the idea `idea_name`.

    The sweeps use the reported configs. All mean scores except the best are synthetic.
    """
    baseline_scores, idea_scores = (
        [score / 1e6 for score in arm_scores] for arm_scores in PUBLISHED_SCORES[idea_name]
    )

    def build_sweep(configs, scores, best_index=0):
        best_mean = statistics.fmean(scores[:4])
        return [
            {"cfg": config, "mean": best_mean * (1 if config == configs[best_index] else 2)}
            for config in configs
        ]

    bench_report = {
        "track": "dynamics",
        "model": "rnn_small",
        "metric_direction": "lower is better",
        "baseline": {
            "best_cfg": {"lr": 0.01},
            "sweep": build_sweep([{"lr": lr} for lr in LEARNING_RATES], baseline_scores, -1),
            "full": {"per_seed": baseline_scores},
        },
        "idea": {"per_seed": idea_scores},
        "comparison": {"p_value": 0.5},
        "mechanism_signature": {
            "confirmed": idea_name != "bellman_variance",
            "inner": {"gap": 0.2},
        },
    }
    if idea_name == "bellman_variance":
        bench_report["idea"]["selected_cfg"] = {"lr": 0.01}
    elif idea_name == "koopman_hjb":
        bench_report["idea_config"] = {"lr": 0.01, "lambda_hjb": 0.001}
    elif idea_name == "realnvp":
        configs = [{"lr": lr, "K": 4} for lr in (0.01, 0.001, 0.01)]
        bench_report["baseline"]["idea_union_sweep"] = build_sweep(configs, idea_scores)
    elif idea_name == "positive_relu":
        configs = [{"lr": 0.01, "penalty": penalty} for penalty in (0.01, 0.1, 1.0)]
        bench_report["idea"] |= {"best_cfg": configs[0], "sweep": build_sweep(configs, idea_scores)}
    else:
        configs = [
            {"lr": lr, "kappa": kappa} for lr in LEARNING_RATES for kappa in (0.25, 0.5, 1.0)
        ]
        bench_report["idea"] = {
            "best_cfg": configs[0],
            "sweep": build_sweep(configs, idea_scores),
            "full": bench_report["idea"],
        }
    report = {"confidence": 9, "bench_report": bench_report}
    return f"# Отчёт {{черновик}}\n\n{json.dumps(report, indent=2)}"
