"""`bitmill doctor`."""

from dataclasses import asdict

from bitmill_cli.common import JsonOption, print_json, print_table


def doctor(as_json: JsonOption = False) -> None:
    """Show which tools were found, and how to get the rest.

    JSON: tools.
    """
    from bitmill_sim.checkup import check_tools

    findings = check_tools()
    if as_json:
        print_json({"tools": [asdict(finding) for finding in findings]})
        return
    rows = ((f.name, f.purpose, f.found or "not found") for f in findings)
    print_table(("tool", "for", "found"), rows)
    print()
    for finding in findings:
        if not finding.found:
            print(f"{finding.name}: {finding.advice}")
