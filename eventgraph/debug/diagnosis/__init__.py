"""From a log to what went wrong in it, with no graph and no model.

activity.py     reads a thread and its subagents as spans: tasks, calls and waits
rules.py        finds the errors, loops, cut replies and waits among those
outliers.py     finds what was slow or large, beside what is usual
assessing.py    sums up a thread, keeps that in a cache, and gives `why`
grouping.py     gives `triage`: all threads by finding, and what sets each group apart
survey.py       goes through an open log a page at a time, for the terminal interface

Triage compares a group with its graph's sound threads by their inputs, calls, arguments, models and
structure, and lists up to three differences that chance does not explain. What is usual is the
median over the thread's other calls of that name, and over up to 128 other threads of its graph, so
a `slow` or `tokens` finding can come or go as the log grows. The thresholds are:

- loop: a tool got the same arguments and gave the same result 4 times, or another call 8 times,
  with nothing new in between. A poll whose result changes, or that sleeps, is no loop.
- tokens: a prompt grew by 4,000 tokens at once, through a result that is 5 times its usual size or
  over 100 kB. Where a server reports no tokens, a tool's result of 48 kB counts.
- slow: a call took 0.5 s or more, and 10 times the usual. It also took 5% of the run, or 2 s and
  100 times the usual. With nothing to compare it to, it took 3 s and 90% of the run. Inner calls,
  sleeps and questions do not count. A call of `shell` is compared only with those of its command.
"""
