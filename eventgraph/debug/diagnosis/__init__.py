"""From a log to what went wrong in it, with no graph and no model.

activity.py     reads a thread and its subagents as spans: tasks, calls and waits
rules.py        finds the errors, loops, cut replies and waits among those
outliers.py     finds what was slow or large, beside what is usual
assessing.py    sums up a thread, keeps that in a cache, and gives `why`
grouping.py     gives `triage`: all threads by finding, and what sets each group apart
survey.py       goes through an open log a page at a time, for the terminal interface
"""
