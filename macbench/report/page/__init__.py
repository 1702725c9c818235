"""One HTML file that opens offline."""

from macbench.report.page.document import render as render
