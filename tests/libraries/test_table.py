"""The table in docs/ecosystem.md says what the cases say."""

from tests import support
from tests.libraries.cases import CASES

ALWAYS = ("same batches", "no stall", "placement")
FEATURES = {"measured": "`run`", "tuned": "`--tune`", "decode cache": "`DecodeCache`", "cache": "`CachedDataset`"}


def placement(cases):
    """Each placement in the table also stands for the checks in `ALWAYS`, unless the row names one as failing."""
    placed = [case for case in cases if "placement" in case.checks]
    if any(getattr(case, "placement", True) is None for case in cases):
        return "refused"
    assert not placed or {check for case in placed for check in case.checks} >= set(ALWAYS)
    return ", ".join(dict.fromkeys(case.placement.value for case in placed))


def features(cases):
    checks, faults = ({check for case in cases for check in getattr(case, name)} for name in ("checks", "faults"))
    working = [name for check, name in FEATURES.items() if check in checks - faults]
    return ", ".join(working + [f"**fails: {FEATURES.get(check, check)}**" for check in sorted(faults)])


def table():
    rows = [["Code", "Placement", "Also tested"], ["---"] * 3]
    for row in dict.fromkeys(case.row for case in CASES):
        cases = [case for case in CASES if case.row == row]
        rows.append([row, placement(cases), features(cases)])
    return "\n".join(f"| {' | '.join(row)} |".replace("  ", " ") for row in rows)


def test_the_docs_have_this_table():
    page = (support.ROOT / "docs/ecosystem.md").read_text()
    assert f"\n\n{table()}\n\n" in page, f"docs/ecosystem.md should have this table:\n\n{table()}"


def test_each_fault_belongs_to_a_check_of_its_case():
    assert not [(case.name, check) for case in CASES for check in case.faults if check not in case.checks]


def test_no_two_cases_share_a_run():
    names = [(type(case), case.name, loop) for case in CASES for loop in getattr(case, "loops", [None])]
    assert len(names) == len(set(names))
