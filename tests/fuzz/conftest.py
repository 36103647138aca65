def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        if cases := dict(report.user_properties).get("cases"):
            terminalreporter.line(f"{cases:>11,} cases  {report.head_line}")
