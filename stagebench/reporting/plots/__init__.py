"""Render figures with manual layout; Matplotlib's automatic layout doubles the rendering time."""

from stagebench.reporting.plots.effects import (
    render_family_plots,
    render_forest_plot,
    render_forest_plots,
)
from stagebench.reporting.plots.study import render_study_plots

__all__ = ["render_family_plots", "render_forest_plot", "render_forest_plots", "render_study_plots"]
