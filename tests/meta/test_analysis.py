import runpy
import sys

import pytest

import stagebench as sb
from support import ROOT


def run_script(script_name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [script_name, *arguments])
    runpy.run_path(str(ROOT / "analysis" / script_name), run_name="__main__")
    return capsys.readouterr().out


def test_discoveries_script_lists_significant_studies(populated_store, monkeypatch, capsys):
    output = run_script("discoveries.py", monkeypatch, capsys)
    assert "of 5 studies" in output
    assert "delta_prediction" in output


def test_best_ideas_script_compares_top_two_ideas(populated_store, monkeypatch, capsys):
    assert "delta_prediction against" in run_script("best_ideas.py", monkeypatch, capsys)


@pytest.mark.slow
def test_across_tracks_script_prints_pooled_effect(populated_store, monkeypatch, capsys):
    output = run_script("across_tracks.py", monkeypatch, capsys, "quick")
    assert all(
        substring in output for substring in ("co2", "diabetes", "dynamics", "Pooled change")
    )


@pytest.mark.slow
def test_results_page_renders_from_minimal_studies():
    """Run every bundled idea end to end, from source file to verdict, and render the page."""
    namespace = runpy.run_path(str(ROOT / "analysis/reported_ideas.py"))
    track_by_idea = {
        idea: None
        for reported_entry in namespace["REPORTED_IDEAS"].items()
        for idea in (reported_entry[0], reported_entry[1][0])
    }
    required_studies = [
        *track_by_idea.items(),
        *((idea, track) for idea, track, _ in namespace["CONTROL_IDEAS"]),
    ]
    completed_studies = {}
    # Use one `sb.run` call per track, to reduce the run time.
    for track in dict.fromkeys(track for _, track in required_studies):
        ideas = [idea for idea, idea_track in required_studies if idea_track == track]
        search_space = {"lr": [0.01]} | ({} if track else {"n_train": [128]})
        options = {
            "preset": "quick",
            "seeds": 2,
            "epochs": 1,
            "space": search_space,
            "track": track,
        }
        studies = sb.run(ideas, engine="plain", quiet=True, **options)
        completed_studies |= {
            (idea, track): study for idea, study in zip(ideas, studies, strict=True)
        }

    def run_study(idea, track=None, on=None, across=None, **_):
        quick_options = {"preset": "quick", "seeds": 2, "engine": "plain", "quiet": True}
        reduced_ladder = {
            parameter_name: [1, 2] if parameter_name == "epochs" else [64, 128]
            for parameter_name in across or ()
        }
        if on or across or (idea, track) not in completed_studies:
            length_options = {} if "epochs" in reduced_ladder else {"steps": 2}
            return sb.run(idea, on=on, across=reduced_ladder, **quick_options, **length_options)
        return completed_studies[idea, track]

    page = namespace["render_page"](run_study)
    assert page.count("unbounded), 2 pairs") == 33
    assert "violation_rate" in page
